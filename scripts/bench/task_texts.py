"""Model-written text for `task_models.py`. What is tuned on and what is scored on share no sentence or clause."""

import random
from pathlib import Path

SPLITS = ("samples", "unseen")
_DEMO_PASSAGES = Path(__file__).parents[1] / "demo_passages.txt"
_UNSEEN_PASSAGES = """\
The town council voted on Tuesday to close the old bridge to cars for at least a year. Engineers had found cracks in
two of the piers, and the cost of the repairs is expected to be more than the whole budget for roads. Shop owners on the
east bank said that they would lose half of their customers, and asked for a temporary crossing to be built.

When a star much heavier than the sun runs out of fuel, its core collapses in less than a second. The outer layers fall
inward, bounce, and are thrown into space at thousands of kilometres a second. For a few weeks the explosion can be
brighter than the rest of its galaxy. Most of the oxygen that we breathe was made inside stars of this kind.

She had not been back to the house since her grandfather died. The key still hung on a nail behind the water tank, and
the kitchen still smelled of coal and apples. Somebody had covered the chairs with sheets. She opened the shutters, sat
down on the stairs, and began to make a list of everything that would have to be sold before the winter.

The visitors were two goals down at half time and had not managed a single shot. Their coach made three changes, and
within ten minutes the game was level. The winner came from a corner in the last minute, when the goalkeeper slipped on
the wet grass. It was the first time in eleven years that they had won a match at this ground.

If you borrow money at a fixed rate, your payments stay the same whatever the central bank decides to do. That makes it
easier to plan, but you will usually pay a little more at the start, and there may be a fee for paying the loan off
early. Ask the lender to show you the total cost over the whole term before you sign anything.

Tomatoes need at least six hours of sun a day and soil that never quite dries out. Plant them deeper than they stood in
the pot, because the buried part of the stem will grow new roots. Tie each plant to a cane as it climbs, and remove the
side shoots once a week. In late summer, cut off the top so that the remaining fruit has time to ripen.

The first printed books were made to look as much like manuscripts as possible. Printers left gaps for capital letters
to be painted by hand, and there were no page numbers or title pages. Within fifty years there were presses in more than
two hundred cities, and the price of a book had fallen so far that a student could own several.

Thank you for your message, and I am sorry that the parcel has not arrived. According to our records it left the
warehouse on Monday and was scanned at the depot the next morning. I have asked the carrier to look for it. If it has
not turned up by the end of the week, we will send you another one or give you your money back."""

# Each list alternates between the splits.
_SUBJECTS = """the film|the story|the script|the acting|the ending|the first hour|the lead performance|the dialogue|the
music|the camera work|this sequel|this remake|the director's approach|the supporting cast|the plot|the pacing|the
central romance|the last act|the humour|the opening scene|the editing|the villain|this documentary|the whole
production"""
_PRAISE = """is a delight|is wonderful|works beautifully|is sharp and funny|has real warmth|is quietly moving|never lets
go|is full of surprises|feels fresh|is better than it needs to be|has a rough charm|stays with you|is handsomely done|
earns its tears|is good enough|holds the attention|has its moments|is not bad at all|grows on you|mostly succeeds"""
_BLAME = """is a mess|is dreadful|falls flat|is dull and obvious|has no life in it|drags badly|never gets going|is full
of holes|feels tired|is worse than it looks|tries too hard|is soon forgotten|is clumsily done|wears out its welcome|is a
little thin|loses its way|could have been shorter|is not quite convincing|runs out of ideas|mostly misfires"""
_NEITHER = """is what you would expect|follows the book|is set in a small town|takes its time|is very loud|is
old-fashioned|is strange|is simple|is much like the last one|will divide people|is hard to describe|is aimed at
children| keeps its distance|is relentlessly sad|is played straight|asks a lot of the viewer"""
_ASIDES = """on a second viewing|for the most part|to be fair|in the end|if you ask me|by the standards of the
genre|after a slow start|for better or worse|given the budget|as far as i could tell|from the first minute|despite the
reviews"""
_JOINTS = (", but ", ", and ", ", although ", "; ", ", while ", ", yet ", ", even if ", ". still, ")
_CLAUSES = {1: 25, 2: 35, 3: 18, 4: 10, 6: 7, 9: 5}
"""How often a review has each number of clauses: most are short, and a few are long."""


def passages(split: str) -> list[str]:
    text = _DEMO_PASSAGES.read_text(encoding="utf-8") if split == SPLITS[0] else _UNSEEN_PASSAGES
    return [" ".join(passage.split()) for passage in text.split("\n\n")]


def reviews(split: str, count: int) -> list[str]:
    """Praise, blame and neither are mixed freely, which leaves some reviews near a classifier's boundary."""
    side = SPLITS.index(split)
    draw = random.Random(side)
    subjects, asides, *verdicts = (
        [" ".join(item.split()) for item in text.split("|")][side::2]
        for text in (_SUBJECTS, _ASIDES, _PRAISE, _BLAME, _NEITHER)
    )

    def clause() -> str:
        aside = f"{draw.choice(asides)}, " if draw.random() < 0.3 else ""
        return f"{aside}{draw.choice(subjects)} {draw.choice(draw.choices(verdicts, (2, 2, 1))[0])}"

    found: dict[str, None] = {}
    while len(found) < count:
        (length,) = draw.choices(list(_CLAUSES), list(_CLAUSES.values()))
        found[clause() + "".join(draw.choice(_JOINTS) + clause() for _ in range(length - 1)) + "."] = None
    return list(found)
