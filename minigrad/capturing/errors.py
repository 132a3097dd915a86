"""The error for code that cannot be captured."""


class CaptureError(RuntimeError):
    """A function given to `capture` does something that a CUDA graph cannot repeat."""


def refusal(what: str, advice: str) -> CaptureError:
    return CaptureError(f"cannot capture a function that {what}. {advice}")
