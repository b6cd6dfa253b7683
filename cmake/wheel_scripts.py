"""Tells the build backend which commands pip is to install."""

from collections.abc import Mapping


class Provider:
    """An editable install gets none, since `make` links the executable in that place."""

    def build_state(self, build_state: str) -> None:
        self._editable = build_state in ("editable", "metadata_editable")

    def dynamic_metadata(
        self, settings: Mapping[str, object], project: Mapping[str, object]
    ) -> dict[str, dict[str, str]]:
        return {"scripts": {} if self._editable else {"unstick": "_unstick_command:main"}}
