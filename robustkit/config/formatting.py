"""Formats a threat model for display."""


def format_threat(norm: str, eps: float | None) -> str:
    """Format a norm and a budget, such as `L∞ ε = 8/255`. An `eps` of None means an unbounded attack."""
    norm_label = norm.upper().replace("INF", "∞")
    if eps is None:
        return f"{norm_label}, no budget"
    numerator = round(eps * 255, 6)
    is_fraction = norm == "linf" and numerator > 0 and (numerator.is_integer() or numerator < 1)
    return f"{norm_label} ε = {f'{numerator:g}/255' if is_fraction else f'{eps:g}'}"
