"""What `train` skipped or reinterpreted while it read the data file."""

import dataclasses

from widemargin.cli import labels


@dataclasses.dataclass
class InputSummary:
    blank_row_count: int = 0
    missing_target_count: int = 0
    missing_target_spellings: list[str] = dataclasses.field(default_factory=list)
    # Maps each label that differs from another only in spelling to the class that it joined.
    merged_labels: dict[str, str] = dataclasses.field(default_factory=dict)
    # Whether regression was inferred for a target with few enough values to be classes.
    is_task_ambiguous: bool = False

    @property
    def skipped_row_count(self) -> int:
        return self.blank_row_count + self.missing_target_count

    def format_lines(self) -> list[str]:
        lines = []
        if self.missing_target_count:
            line = f"Rows left out for having no target: {self.missing_target_count:,}"
            spellings = labels.format_labels(self.missing_target_spellings)
            lines.append(f"{line} ({spellings})" if spellings else line)
        if merged := self.merged_labels:
            lines.append(
                f"Read as {labels.format_labels(merged.values())}: {labels.format_labels(merged)}; "
                "--literal-labels keeps them apart"
            )
        if self.is_task_ambiguous:
            lines.append(
                "The target was read as a quantity; --task classification makes it classes"
            )
        if self.blank_row_count:
            lines.append(f"Blank rows left out: {self.blank_row_count:,}")
        return lines
