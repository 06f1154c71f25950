"""The kinds of unit. Each gives a few primitives, and all else is written once over them."""
