"""Run the app code of runners/ on a bundle, greedily, and print a line of JSON for each turn.

python scripts/run_app.py android|react-native BUNDLE --max-new-tokens N --say TEXT [--say TEXT ...]

It builds what it needs in build/, the first time in a few minutes.
"""

import argparse
import json
import sys
from pathlib import Path

import app_android
import app_react_native

_PLATFORMS = {"android": app_android.chat, "react-native": app_react_native.chat}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("platform", choices=_PLATFORMS)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--system")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--say", action="append", required=True, metavar="TEXT", help="a turn; repeat it for more")
    args = parser.parse_args()
    if args.max_new_tokens < 1:
        parser.error("--max-new-tokens has to be 1 or more")
    if not (args.bundle / "etkit.json").is_file():
        parser.error(f"{args.bundle} has no etkit.json: give the folder that `etkit export` wrote")
    try:
        turns = _PLATFORMS[args.platform](args.bundle, args.say, args.max_new_tokens, args.system)
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} is missing.\nInstall it: this needs Node, and for Android a JDK, Maven and cc.")
    except RuntimeError as error:
        sys.exit(str(error))
    for turn in turns:
        if "error" in turn:
            sys.exit(turn["error"])
        print(json.dumps(turn), flush=True)


if __name__ == "__main__":
    main()
