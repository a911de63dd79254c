"""What a run asks of precision, as plain values."""

from dataclasses import dataclass

from routes.expression import Term
from tuner.backends.families import PRECISION, backend_prefixes


@dataclass(frozen=True)
class PrecisionRequest:
    """The regions and formats that the user's expression and any stored routes name."""

    terms: tuple[Term, ...] = ()
    """The user's expression, from `routes.expression.read_terms`."""
    stored_knobs: tuple[str, ...] = ()
    """The knobs of stored routes, which may have any value."""
    search: bool = False
    """Whether every region is searched, named or not."""
    format_flags: tuple[str, ...] = ()
    """Those of trtexec's flags, such as --int8, that limit the search to some formats."""
    scope: str = ""
    """Follows `-precision:` in the name of each region, where several models are tuned together."""

    @property
    def names(self) -> list[str]:
        """Every knob name and pattern that is asked for."""
        return [term.name for term in self._all_terms()]

    @property
    def may_name_regions(self) -> bool:
        """Where it does not, the model need not be cut into regions at all."""
        if self.search:
            return True
        for term in self._all_terms():
            is_for_back_end = term.is_one_name and term.name.lower().startswith(backend_prefixes())
            if not is_for_back_end:
                return True
        return False

    @property
    def names_precision(self) -> bool:
        """Whether a name is plainly that of a precision knob, whether or not the model has it."""
        return any(name.startswith(PRECISION) for name in self.names)

    @property
    def takes_any_format(self) -> bool:
        if self.search:
            return True
        return any(term.values is None for term in self._all_terms())

    def names_format(self, name: str) -> bool:
        """Whether any term has this value. A pattern may hit a region without saying so."""
        return bool(self._terms_with(name))

    def demands_format(self, name: str) -> bool:
        """Whether a term that is plainly about precision has this value."""
        word = PRECISION.strip("-:")
        return any(word in term.name.lower() for term in self._terms_with(name))

    def _terms_with(self, value: str) -> list[Term]:
        found = []
        for term in self.terms:
            if term.values and value in map(str.lower, term.values):
                found.append(term)
        return found

    def _all_terms(self) -> list[Term]:
        terms = list(self.terms)
        for name in self.stored_knobs:
            if name.startswith(PRECISION):
                terms.append(Term(name, None, varies=True))
        return terms
