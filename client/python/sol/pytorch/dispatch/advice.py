"""What a warning tells the user to do."""

from sol.pytorch.base.refusals import HandedOver, NeedsDynamo, TooManyCompiles, Unsupported

ON_FALLBACKS = "The rest is compiled. If they are slow, move them out of the model; sol.explain(model) counts them."
ON_SIZES = "Change that line, or pad the inputs to a few sizes."

# The first whose words occur in the reason counts.
_BY_WORDS = {
    "tensors of class": "Convert such tensors to plain ones, or put sol.optimize on the modules that have none.",
    "sparse, nested": "Pass a dense tensor, or put sol.optimize on the modules that get one.",
    "is active": "Call the model outside it.",
    "is registered": "Remove the hook, or register it on the modules that need it.",
    "verification failed": "This is a fault in SOL. The result is PyTorch's, and so is right.",
    "it raised": "This may be a fault in SOL. The result is PyTorch's, and so is right.",
    "daemon": "`solctl doctor` checks the daemon.",
    "out of memory": "Use a smaller batch.",
    "computes nothing": "Put sol.optimize on the module that does the work, and call what it returns.",
    "looks inside": "Pass tensors or plain values in its place, or put sol.optimize on the module that gets those.",
    "call after call": "Pass what changes as a tensor, or keep it out of the model.",
}
_BY_KIND: dict[type[Unsupported], str] = {
    HandedOver: 'PyTorch keeps such calls from now on; sol.config["strict"] = True would keep them compiled.',
    TooManyCompiles: f"Calls that fit a plan still use it. {ON_SIZES}",
    NeedsDynamo: "Move that out of the model, or put sol.optimize on the modules inside it.",
}


def advice_for(kind: type[Unsupported], reason: str) -> str:
    if kind in (HandedOver, TooManyCompiles):
        return _BY_KIND[kind]
    fitting = (advice for words, advice in _BY_WORDS.items() if words in reason)
    return next(fitting, _BY_KIND.get(kind, "Change that, or put sol.optimize on the modules that are free of it."))
