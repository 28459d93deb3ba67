"""Write Debian's `fortunes` as data for the recipes of pretrained models.

    python benchmarks/write_fortunes.py FOLDER

topics.csv has 3,500 texts of six topics, of which a run holds out 700. definitions.jsonl has
chats in which the user asks for a word, and the answer is its definition.
"""

import csv
import json
import random
import re
import sys
from pathlib import Path

FORTUNES = Path("/usr/share/games/fortunes")
TOPICS = "computers", "politics", "science", "songs-poems", "work", "men-women"
TEXTS = 3500


def fortunes(topic):
    entries = (FORTUNES / topic).read_text(errors="replace").split("\n%\n")
    return [text for each in entries if (text := " ".join(re.sub(".\b", "", each).split()))]


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    topics = {text: topic for topic in TOPICS for text in fortunes(topic)}
    with (folder / "topics.csv").open("w", newline="") as file:
        rows = random.Random(0).sample(sorted(topics.items()), TEXTS)
        csv.writer(file).writerows([("text", "topic"), *rows])
    with (folder / "definitions.jsonl").open("w") as file:
        for text in fortunes("definitions"):
            if found := re.fullmatch(r"([\w' -]{2,30}), (?:n|v|adj)\.?: (.{10,200})", text):
                turns = ("user", f"Define {found[1].lower()}."), ("assistant", found[2])
                messages = [{"role": role, "content": content} for role, content in turns]
                print(json.dumps({"messages": messages}), file=file)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
