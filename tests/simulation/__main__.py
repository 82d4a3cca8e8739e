"""Runs many seeds: `python -m tests.simulation --seeds 100000 --from 0`."""

import argparse
import gc
import logging
import sys
import time
import traceback

from msgspec import Raw, structs

from tests.simulation.loop import START
from tests.simulation.undoing import UndoWorld
from tests.simulation.world import World


def describe(event):
    defaults = {field.name: field.default for field in structs.fields(event)}
    shown = {name: value for name, value in structs.asdict(event).items() if value != defaults[name]}
    shown["at"] = round(event.at - START, 3)
    words = (f"{name}={bytes(value).decode() if type(value) is Raw else value}"[:90] for name, value in shown.items())
    return " ".join((type(event).__name__, *words))


def show_history(world):
    for at, write in world.history:
        print(f"{at - START:.3f} {write.execution_id} epoch {write.epoch} {write.release or ''}")
        for event in write.events:
            print(f"    {describe(event)}")
        for message in write.messages:
            print(f"    to {message.to}: {describe(message.event)}")
    print("faults:", *world.faults.staged)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many to run")
    parser.add_argument("--from", type=int, default=0, dest="first", help="the first seed")
    parser.add_argument("--crash-at", type=int, help="crash once, at this commit boundary, in place of random faults")
    parser.add_argument("--show", action="store_true", help="print every commit of a seed that fails")
    parser.add_argument("--undo", action="store_true", help="run flows whose steps have undos")
    options = parser.parse_args()
    logging.getLogger("quoral").setLevel(logging.CRITICAL)
    gc.set_threshold(100_000)  # A run's objects all die together, so frequent collections find nothing.
    began, failed, commits, faults = time.monotonic(), 0, 0, 0
    for seed in range(options.first, options.first + options.seeds):
        world = (UndoWorld if options.undo else World)(seed, options.crash_at)
        try:
            world.run()
        except Exception as error:
            failed += 1
            if options.show:
                show_history(world)
                traceback.print_exc(file=sys.stdout)
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:300]}", flush=True)
        commits, faults = commits + world.faults.commits, faults + len(world.faults.staged)
    took = time.monotonic() - began
    print(f"{options.seeds} seeds, {failed} failed; {commits} commits, {faults} faults; {took:.0f} s")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
