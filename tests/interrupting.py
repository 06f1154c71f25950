"""Ctrl-C, as a user would press it once a long call is under way."""

import signal
import subprocess
import sys


def output_after_ctrl_c(script, num_frames):
    """Runs a script until its bar has been drawn so many times, and returns what it then prints."""
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        try:
            # The bar is drawn at the start, and again as blocks end.
            frames = 0
            while frames < num_frames and (byte := child.stderr.read(1)):
                frames += byte == b"\r"
            child.send_signal(signal.SIGINT)
            return child.communicate(timeout=120)[0]
        finally:
            child.kill()
