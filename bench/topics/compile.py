"""What it costs to compile a small program."""

import subprocess

from harness import ROOT, Failed, Measure, Row, Target, Trial

COMPILE = ["g++", "-std=c++20", "-O2", "-c", "-o", "/dev/null", "-I", str(ROOT / "include")]


def compiling(source: str, *flags: str) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        timed = [trial.need("time"), "--format", "%U %S %M", *COMPILE, *flags, str(ROOT / source)]
        done = subprocess.run(timed, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise Failed(f"cannot compile {source}:\n{done.stderr[-4000:]}")
        user, system, kibibytes = map(float, done.stderr.split()[-3:])
        return {"CPU s": user + system, "MiB": kibibytes / 1024}

    return measure


OURS = "examples/tour.cpp"
ASIO = "bench/peers/asio_tour.cpp"

ROWS = [
    Row("compile/tour", "Compiling a small client and server with g++ -O2", rounds=3,
        contenders={"usbrdma-separate": compiling(OURS, "-DUSBRDMA_SEPARATE_COMPILATION"),
                    "asio-separate": compiling(ASIO, "-DASIO_SEPARATE_COMPILATION"),
                    "usbrdma": compiling(OURS), "asio": compiling(ASIO)},
        targets=[Target("usbrdma-separate", "CPU s", "<=", 1, ["asio-separate"]),
                 Target("usbrdma", "CPU s", "<=", 3.5, ["asio"])]),
]
