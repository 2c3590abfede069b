"""The progress of a fetch from the Hub."""

from typing import Any

from huggingface_hub.utils.tqdm import tqdm

_QUIET_SECONDS = 1


class LateBar(tqdm):
    """Most fetches find their files in the cache, and show nothing."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["delay"] = _QUIET_SECONDS
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]

    def display(self, *args: Any, **options: Any) -> Any:
        """A new description or total would show it in spite of the delay."""
        is_due = self.format_dict["elapsed"] >= _QUIET_SECONDS
        return is_due and super().display(*args, **options)
