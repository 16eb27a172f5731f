"""For each kind of obstacle: what a user can change, and whether Dynamo would be right on it."""

from typing import NamedTuple


class Advice(NamedTuple):
    text: str
    allows_dynamo: bool = True


# By words of the obstacle's description. The first that fits counts.
_BY_WORDS = {
    # Dynamo freezes some draws, and compiles away an operator whose error is caught.
    "a draw from": Advice("Draw with torch, or draw before the call and pass the result.", False),
    "a try around": Advice("Check the data first, or use the operator's `_ex` form.", False),
    "catches the": Advice("Test for the case, and do not catch its error.", False),
    "checkpoint whose function writes": Advice("Write outside the checkpoint.", False),
    "depends on data": Advice("Use torch.where or torch.cond to compile it too."),
    "the clock": Advice("Read the clock outside the call."),
    "torch.compiler.disable": Advice("Take the decorator off to compile it too."),
    "subclass": Advice("Pass a plain tensor to compile it too."),
    "native function": Advice("Wrap it with torch.library.custom_op to compile it too."),
    "global flags": Advice("Set the flags around the call."),
    "seeds the": Advice("Seed the generator before the call."),
    "an iterator": Advice("Take the next item before the call, and pass it."),
    "keeps changing": Advice("Keep what changes in a number or a tensor, or stop reading it."),
    "places of Python state": Advice("Pass only the part that the call needs."),
}
_OTHERWISE = Advice("Move that code out of the call, or into a small module of its own.")


def advice_for(obstacle: str) -> Advice:
    return next((it for words, it in _BY_WORDS.items() if words in obstacle), _OTHERWISE)
