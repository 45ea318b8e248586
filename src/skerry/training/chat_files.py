"""The files that go beside saved weights: the tokenizer, the processor, the chat template and the stops."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from skerry.models.builder import TrainableModel
from skerry.models.loading import find_file

TEMPLATE = "chat_template.jinja"
HOLD_A_TEMPLATE = ("tokenizer_config.json", "chat_template.json")  # under the key "chat_template"
TOKENIZER_FILES = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt")
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
MORE_TEMPLATES = "additional_chat_templates/{}.jinja"
GENERATION = "generation_config.json"


def read_original_files(model: str, tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    """Those of a model's files that training does not change, by name."""
    template = tokenizer.chat_template
    names = [TEMPLATE, GENERATION, *HOLD_A_TEMPLATE, *TOKENIZER_FILES, *PROCESSOR_FILES]
    names += tokenizer.vocab_files_names.values()
    names += map(MORE_TEMPLATES.format, template if isinstance(template, dict) else ())
    return {name: file.read_bytes() for name in dict.fromkeys(names) if (file := find_file(model, name))}


@dataclass(frozen=True)
class ChatFiles:
    """What makes a saved model read and end chats as the run did.

    The `original` model's own files are copied, since older libraries cannot read those that transformers now writes.
    """

    original: str  # a folder or a hub id
    files: dict[str, bytes]  # the original's, by name. They are held here, since its folder may be gone by the end
    template: str | None = None  # the run's, if it or its variables are not the original's
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()

    def save(self, folder: Path, trainable: TrainableModel) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

        has_new_processor = trainable.processor is not None and bool(trainable.spec.vision)
        if has_new_processor:
            self._save_processor(folder, trainable)
        if self.template:
            self._save_template(folder, self.template)
        self._save_stops(folder, trainable)

    def _save_processor(self, folder: Path, trainable: TrainableModel) -> None:
        """Write the processor's settings anew, and leave the tokenizer's files as they are."""
        assert trainable.processor is not None
        scratch = folder / "processor"
        trainable.processor.save_pretrained(scratch)
        for name in PROCESSOR_FILES:
            (folder / name).unlink(missing_ok=True)
            if (scratch / name).exists():
                (scratch / name).rename(folder / name)
        shutil.rmtree(scratch)

    def _save_template(self, folder: Path, template: str) -> None:
        """Write the run's template wherever a library looks for one, with the run's variables as its defaults."""
        defaults = "".join(
            f"{{% set {name} = {name} | default({json.dumps(value, ensure_ascii=False)}) %}}"
            for name, value in self.template_kwargs.items()
        )
        template = defaults + template
        (folder / TEMPLATE).write_text(template, encoding="utf-8")
        for file in (folder / name for name in HOLD_A_TEMPLATE):
            settings = json.loads(file.read_bytes()) if file.exists() else {}
            if "chat_template" in settings:
                file.write_text(json.dumps(settings | {"chat_template": template}, indent=2))

    def _save_stops(self, folder: Path, trainable: TrainableModel) -> None:
        """Add to the generation config whatever else ended a reply."""
        file = folder / GENERATION
        own = trainable.model.generation_config
        settings = json.loads(file.read_bytes() if file.exists() else own.to_json_string())

        stated = settings.get("eos_token_id")
        ids = [token for token in (stated if isinstance(stated, list) else [stated]) if token is not None]
        added: dict[str, object] = {}
        if new_ids := sorted(self.stop_ids - {*ids}):
            added["eos_token_id"] = [*ids, *new_ids]
        if self.stop_strings:
            added["stop_strings"] = list(self.stop_strings)

        if added or not file.exists():
            # With this mark, transformers 4 would make the settings anew from config.json.
            settings.pop("_from_model_config", None)
            file.write_text(json.dumps(settings | added, indent=2))
