"""A job with `survive` that ends after five steps with three ranks.

Its first argument is run after each step, and its second, if any, before all else.
"""

import os
import sys
import time

import repliq

exec("".join(sys.argv[2:]))
context = repliq.Context(survive=True, devices="host")
is_original, seat, full_steps = not context.is_newcomer, os.environ["RANK"], 0
while full_steps < 5:
    try:
        if context.should_regroup:
            context.regroup()
            full_steps = 0
        context.commit_step()
    except repliq.RankLostError:
        continue
    full_steps += context.ranks == 3
    exec(sys.argv[1])
    time.sleep(0.01)
