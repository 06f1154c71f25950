"""The count of bytes behind the figures for accelerators, on a program small enough to add up."""

from benchmarks.traffic import Traffic, traffic_of

HLO = """
%exp_of_a_row (table: f32[10,100], row: s32[]) -> f32[1,100] {
  %table = f32[10,100]{1,0} parameter(0)
  %row = s32[] parameter(1)
  %slice = f32[1,100]{1,0} dynamic-slice(%table, %row, %row), dynamic_slice_sizes={1,100}
  ROOT %exp = f32[1,100]{1,0} exponential(%slice)
}

%cheap (x: f32[1,100]) -> f32[1,100] {
  ROOT %x = f32[1,100]{1,0} parameter(0)
}

%costly (y: f32[1,100]) -> f32[1,100] {
  %y = f32[1,100]{1,0} parameter(0)
  ROOT %copy = f32[1,100]{1,0} copy(%y)
}

%goes_on (state: (s32[], f32[10,100])) -> pred[] {
  ROOT %yes = pred[] constant(true)
}

%turn (carry: (s32[], f32[10,100])) -> (s32[], f32[10,100]) {
  ROOT %carry = (s32[], f32[10,100]{1,0}) parameter(0)
  %i = s32[] get-tuple-element(%carry), index=0
  %t = f32[10,100]{1,0} get-tuple-element(%carry), index=1
  %f = f32[1,100]{1,0} fusion(%t, %i), kind=kLoop, calls=%exp_of_a_row
  %c = f32[1,100]{1,0} conditional(%i, %f, %f), branch_computations={%cheap, %costly}
}

ENTRY %main (start: (s32[], f32[10,100])) -> (s32[], f32[10,100]) {
  %start = (s32[], f32[10,100]{1,0}) parameter(0)
  %known = (s32[], f32[10,100]{1,0}) while(%start), condition=%goes_on, body=%turn, CONFIG
  ROOT %open = (s32[], f32[10,100]{1,0}) while(%known), condition=%goes_on, body=%turn
}
""".replace("CONFIG", 'backend_config={"known_trip_count":{"n":"10"}}')


def test_loops_slices_and_branches():
    # Eleven turns. In each, a fusion reads a row and its number, and the costly branch copies it.
    assert traffic_of(HLO) == Traffic(launches=22, read=11 * 804, written=11 * 800, open_loops=1)
