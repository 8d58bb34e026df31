"""Comparison of node ids under Unicode normalisation, since macOS and some editors store accents decomposed."""

import unicodedata
from collections.abc import Iterable, Iterator

from hwctl.core.errors import InputError, format_suggestion


def normalise_id(node_id: str) -> str:
    """Return `node_id` in Unicode normal form C."""
    return unicodedata.normalize("NFC", node_id)


class NodeIds:
    """A set of node ids, in which strings with the same Unicode normal form C are the same id."""

    def __init__(self, node_ids: Iterable[str]) -> None:
        self._ids_by_normal_form = {normalise_id(node_id): node_id for node_id in node_ids}

    def __contains__(self, node_id: str) -> bool:
        return normalise_id(node_id) in self._ids_by_normal_form

    def __iter__(self) -> Iterator[str]:
        return iter(self._ids_by_normal_form.values())

    def resolve(self, location: str, node_id: str) -> str:
        """Return the id in this set that equals `node_id` after Unicode normalisation.

        Raises:
            InputError: The set has no such id. The message starts with `location`.
        """
        try:
            return self._ids_by_normal_form[normalise_id(node_id)]
        except KeyError:
            raise InputError(f'{location}: unknown node "{node_id}"; {format_suggestion(node_id, self)}') from None
