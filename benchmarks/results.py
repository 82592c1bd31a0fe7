"""The table that the Python benchmarks print, as harness.cpp does for those in C++."""

import json
import os

CHECK_ONLY = "BENCH_CHECK_ONLY" in os.environ


def report(case: str, measured: dict[str, float], note: str, unit: str = "ms") -> None:
    """Sets repliq's figure against the least of the others."""
    if CHECK_ONLY:
        print(f"{case}: checked")
        return
    others = dict(measured)
    ours = others.pop("repliq")
    best = min(others, key=others.__getitem__)
    ratio = others[best] / ours
    rest = "".join(f"; {name} {others[name]:.4g} {unit}" for name in others if name != best)
    figures = f"{ours:>9.5g} {others[best]:>9.5g} {unit:<6} {ratio:>6.3g}"
    print(f"{case:<30} {figures}  {best}{rest}; {note}")
    if path := os.environ.get("BENCH_JSON_LINES"):
        row = {"case": case, "ours": ours, "baseline": others[best], "baseline_name": best}
        with open(path, "a") as file:
            print(json.dumps({**row, "unit": unit, "ratio": ratio}), file=file)
