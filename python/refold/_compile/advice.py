"""What a user can change for each fallback, and whether Dynamo would be right on an obstacle."""

from typing import NamedTuple


class Advice(NamedTuple):
    text: str
    allows_dynamo: bool = True


# By words of the obstacle's description. The first that fits counts.
_BY_WORDS = {
    # Dynamo freezes some draws and a formula's state, and drops an operator whose error is caught.
    "the backward formula of": Advice(
        "Put that part of the formula in a custom operator of its own. A library's can stay.", False
    ),
    "no autograd formula": Advice("Register one, or call it under torch.no_grad().", False),
    "a draw from": Advice("Draw with torch, or draw before the call and pass the result.", False),
    "a try around": Advice("Check the data first, or use the operator's `_ex` form.", False),
    "catches the": Advice("Test for the case, and do not catch its error.", False),
    "checkpoint whose function writes": Advice("Write outside the checkpoint.", False),
    "depends on data": Advice("Use torch.where or torch.cond to compile it too."),
    "the clock": Advice("Read the clock outside the call."),
    "torch.compiler.disable": Advice("Take the decorator off to compile it too."),
    "subclass": Advice(
        "Pass a plain tensor to compile it too. A sharded or quantised weight can stay."
    ),
    "native function": Advice("Wrap it with torch.library.custom_op to compile it too."),
    "global flags": Advice("Set the flags around the call."),
    "generator's state": Advice("Read the state before the call."),
    "seeds the": Advice("Seed the generator before the call."),
    "an iterator": Advice("Take the next item before the call, and pass it."),
    "keeps changing": Advice("Keep what changes in a number or a tensor, or stop reading it."),
    "places of Python state": Advice("Pass only the part that the call needs."),
    "follow freezing": Advice("Turn Inductor's freezing off, or use torch.compile."),
    "the text of": Advice("Return the tensor, and format it after the call."),
    "a tensor inside the data": Advice("Build it with torch.stack."),
    "one of its views": Advice("Fill a tensor that the call makes, as in `out[i] = value`."),
    "memory of a NumPy": Advice("Convert the array outside the call, or clone the tensor."),
    "detach_ of": Advice("Assign the result of detach() instead."),
    "sizes or strides": Advice("Use the operator that returns a view, and not the in-place one."),
}
_OTHERWISE = Advice("Move that code out of the call, or into a small module of its own.")
FOR_HOOKS = "A library's hooks, such as FSDP's, can stay."
FOR_PYTORCH = "That module is PyTorch's own, so there is nothing to change."


def advice_for(obstacle: str) -> Advice:
    return next((it for words, it in _BY_WORDS.items() if words in obstacle), _OTHERWISE)


# By words of the reason for which a graph is left whole.
_FOR_WHOLE_GRAPHS = {
    " failed with ": "If the model runs without refold, this is a fault of refold's: report it.",
    "freezing": "Turn Inductor's freezing off to share the layers.",
    "CUDA graph": "Use a mode without CUDA graphs, such as max-autotune-no-cudagraphs.",
    "C++ wrapper": "Compile with split=True.",
    "changes between calls": "Pass the float as a tensor, or use refold.compile.",
    "may do anything": "Call it outside the compiled code, or name it in `pure` if it is pure.",
    "metadata": "Use the operator that returns a view instead of the in-place one.",
    " writes to ": "Compute a new tensor instead of writing in place.",
    "depends on data": "Keep the shapes fixed, for example by masking instead of selecting.",
    "its input": "Pass plain tensors, or use refold.compile.",
    "Dynamo has not traced": "Use refold.compile, which traces into that module.",
    "no input gives": "Pass that size as a tensor's dimension, or compile with dynamic=False.",
}
_FOR_ANY_GRAPH = "To compile sooner, give each layer to torch.compile on its own."


def advice_for_whole_graph(reason: str) -> str:
    return next((it for words, it in _FOR_WHOLE_GRAPHS.items() if words in reason), _FOR_ANY_GRAPH)
