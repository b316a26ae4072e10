"""Print the answer in each line of a results file, whichever dialect the line is in."""

import json
import sys

with open(sys.argv[1], encoding="utf-8") as lines:
    for row in map(json.loads, lines):
        if "custom_id" in row:
            print(row["custom_id"], repr(row["response"]["body"]["choices"][0]["message"]["content"]))
        else:
            print(row["request"]["id"], repr(row["result"]["choices"][0]["text"]))
