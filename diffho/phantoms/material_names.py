"""Text that parses as a chemical formula, but is more likely an abbreviation or a typing error."""

import re

# Upper or lower case. Several also parse as formulas: "PVC" as phosphorus, vanadium and carbon.
ABBREVIATIONS = {
    "pc": "polycarbonate",
    "pe": "polyethylene",
    "pp": "polypropylene",
    "ps": "polystyrene",
    "ptfe": "teflon",
    "pvc": "polyvinyl chloride",
}
# The compounds whose usual formula consists of capital letters alone.
_CAPITALIZED_FORMULAS = frozenset(
    ("BN", "BP", "HF", "HI", "KF", "KI", "KOH", "NO", "UC", "UN", "VC", "VN", "WC", "YN", "YP")
)
_ALLOY_DESIGNATIONS = re.compile(r"Ti6Al4V|Ti6Al7Nb|Co28Cr6Mo")
_ELEMENT_AND_COUNT = re.compile(r"([A-Z][a-z]?)([\d.]*)")


def explain_ambiguous_formula(formula: str) -> str | None:
    """Why a valid `formula` probably means another material, or None if it is unambiguous."""
    terms = _ELEMENT_AND_COUNT.findall(formula)
    if re.fullmatch("[A-Z]{2,}", formula) and formula not in _CAPITALIZED_FORMULAS:
        return "it looks like an abbreviation, or a symbol in the wrong case"
    if _ALLOY_DESIGNATIONS.fullmatch(formula):
        return "an alloy's designation gives percentages by mass, and a formula counts atoms"
    is_one_element = len({element for element, _ in terms}) == 1
    if any(re.match(r"0\d", n) or (is_one_element and re.match(r"\d\d", n)) for _, n in terms):
        return "it looks like a grade number, or has the digit 0 in place of the letter O"
    return None


def make_formula_explicit(formula: str) -> str:
    """The same formula in a form that is never ambiguous, such as "P1U1" for "PU"."""
    terms = _ELEMENT_AND_COUNT.findall(formula)
    if len(elements := {element for element, _ in terms}) == 1:
        return elements.pop()
    return _ELEMENT_AND_COUNT.sub(lambda term: f"{term[1]}{float(term[2] or 1):g}", formula)
