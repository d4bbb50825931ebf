"""The merged model's tokenizer and configs: the fork's, with the instruct model's chat set-up."""

import shutil
from pathlib import Path
from typing import Any

from alignment.checkpoint import Checkpoint
from alignment.errors import AlignmentError
from alignment.output import write_json
from alignment.vocabulary import Vocabulary

_ROLES = ("bos", "eos", "pad")
_LEGACY_FILES = ("tokenizer.model", "vocab.json", "merges.txt")
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class ChatSetup:
    """Ids are carried over by token string, since the fork may have renumbered its tokens."""

    def __init__(self, instruct: Checkpoint, theirs: Vocabulary, ours: Vocabulary):
        self._theirs, self._ours = theirs, ours
        self._settings = _tokenizer_settings(theirs.owner)
        self._generation = instruct.read_json("generation_config.json")
        self._templates = _templates(theirs.owner, self._settings)
        self.template: str | None = self._templates.get("default")

        self._special: dict[str, list[str]] = {}
        for role in _ROLES:
            found: list[Any] = []
            for source in (self._generation, instruct.config):
                value: Any = source.get(f"{role}_token_id")
                found += map(theirs.tokens.get, value if isinstance(value, list) else [value])
            found.append(_spelling(self._settings.get(f"{role}_token")))
            self._special[role] = [text for text in dict.fromkeys(found) if text in theirs.ids]

        used = [text for text in theirs.added if any(text in t for t in self._templates.values())]
        self.tokens = list(dict.fromkeys([*used, *self._special["eos"]]))
        """The tokens that frame a chat."""
        needed = dict.fromkeys([*self.tokens, *self._special["bos"], *self._special["pad"]])
        missing = sorted((t for t in needed if t not in ours.ids), key=theirs.ids.__getitem__)
        self.appended = {text: index for index, text in enumerate(missing, ours.size)}
        """The ones that the fork lacks, with their new ids."""
        self.ids = ours.ids | self.appended

    def write(self, folder: Path, config: dict[str, Any]) -> None:
        """Write everything but the weights. `config` lacks only its token ids."""
        ids: dict[str, Any] = {}
        for role, tokens in self._special.items():
            numbers = [self.ids[text] for text in tokens]
            if numbers:
                ids[f"{role}_token_id"] = (
                    numbers if role == "eos" and len(numbers) > 1 else numbers[0]
                )
        write_json(folder / "config.json", config | ids)
        sampling = {key: self._generation[key] for key in _SAMPLING if key in self._generation}
        write_json(folder / "generation_config.json", sampling | ids)
        if self._ours.present:
            self._write_tokenizer(folder)

    def _write_tokenizer(self, folder: Path) -> None:
        owner, settings = self._ours.owner, _tokenizer_settings(self._ours.owner)
        # A chat token must be matched whole, even if the fork knows it only as an ordinary token.
        promoted = [t for t in self.tokens if t in self._theirs.added and t not in self._ours.added]
        new = {text: self.ids[text] for text in [*promoted, *self.appended]}
        if new or not (owner.folder / "tokenizer.json").is_file():
            spec = self._ours.specification()
            flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            for text, index in sorted(new.items(), key=lambda item: item[1]):
                token = self._theirs.added.get(text, flags | {"content": text, "special": True})
                spec["added_tokens"].append(token | {"id": index})
            listed = {str(t["id"]): t.copy() for t in spec["added_tokens"]}
            for token in listed.values():
                del token["id"]
            settings["added_tokens_decoder"] = listed
            write_json(folder / "tokenizer.json", spec)
        else:
            shutil.copyfile(owner.folder / "tokenizer.json", folder / "tokenizer.json")
        for name in _LEGACY_FILES:  # Converters to other formats still look for these.
            if (owner.folder / name).is_file():
                shutil.copyfile(owner.folder / name, folder / name)

        for role in _ROLES:
            if (text := _spelling(self._settings.get(f"{role}_token"))) in self.ids:
                settings[f"{role}_token"] = text
        settings.pop("chat_template", None)
        if len(self._templates) > 1:
            named = self._templates.items()
            settings["chat_template"] = [{"name": name, "template": text} for name, text in named]
        elif self.template:
            (folder / "chat_template.jinja").write_text(self.template, encoding="utf-8")
        write_json(folder / "tokenizer_config.json", settings)


def _tokenizer_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    settings = checkpoint.read_json("tokenizer_config.json")
    legacy = checkpoint.read_json("special_tokens_map.json")
    return {
        key: _spelling(value) for key, value in legacy.items() if "additional" not in key
    } | settings


def _spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _templates(checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[str, str]:
    """By name. As in transformers, files win over tokenizer_config.json."""
    paths = {
        path.stem: path for path in checkpoint.folder.glob("additional_chat_templates/*.jinja")
    }
    if (default := checkpoint.folder / "chat_template.jinja").is_file():
        paths["default"] = default
    if paths:
        return {name: path.read_text(encoding="utf-8") for name, path in paths.items()}
    found = settings.get("chat_template") or checkpoint.read_json("chat_template.json").get(
        "chat_template"
    )
    if isinstance(found, list):
        return {entry["name"]: entry["template"] for entry in found}
    if found is not None and not isinstance(found, str):
        raise AlignmentError(f"The chat template of {checkpoint.name} is not text.")
    return {"default": found} if found else {}
