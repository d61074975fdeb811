"""Runs the soaks, each on a throwaway broker, and exits with 1 if a guarantee was broken."""

import argparse
import importlib
import random
import sys

SOAKS = ("calls", "watches", "sql")  # modules whose `run(seconds, seed)` returns violations


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("soaks", nargs="*", metavar="{calls,watches,sql}", help="default: all")
    parser.add_argument("--seconds", type=float, default=600, help="for each; default: 600")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    args = parser.parse_args()
    if unknown := set(args.soaks) - set(SOAKS):
        parser.error(f"there is no soak called {unknown.pop()}")
    failed = False
    for name in args.soaks or SOAKS:
        print(f"== {name}: {args.seconds:g} s, seed {args.seed}", flush=True)
        violations = importlib.import_module(f"tests.soak.{name}").run(args.seconds, args.seed)
        for violation in violations[:20]:
            print("VIOLATION:", violation)
        print(f"== {name}: {len(violations)} violations", flush=True)
        failed |= bool(violations)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
