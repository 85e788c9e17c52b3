"""What preprocessing did to each column, as records that reports format."""

import dataclasses
import enum


class ColumnStatus(enum.StrEnum):
    USED = "used"
    DROPPED = "dropped"  # no encoder reads the column
    PRUNED = "pruned"  # the learned kernel gives all its features zero weight


class ColumnReason(enum.StrEnum):
    """Why a column is dropped. Each value is the text that reports show."""

    REQUESTED = "as asked"
    EMPTY = "empty"
    CONSTANT = "constant"
    IDENTIFIER = "looks like an identifier"
    ROW_COUNTER = "looks like an identifier, as it counts the rows"
    GROUP_LABELS = "it names the groups"
    ELAPSED_TIME = "elapsed time would make every later row unusual"
    NO_REPEATED_VALUE = "no value occurs twice"
    NO_REPEATED_WORD = "text in which no word occurs twice"
    UNINFORMATIVE_TEXT = "short texts that seem to tell nothing"


@dataclasses.dataclass
class ColumnNote:
    name: str
    status: ColumnStatus
    # The encoding, or the reason for dropping. No code may parse it.
    description: str

    def __post_init__(self) -> None:
        self.status = ColumnStatus(self.status)  # a model file stores the plain string

    def format_text(self) -> str:
        if self.status == ColumnStatus.DROPPED:
            return f"dropped: {self.description}"
        if self.status == ColumnStatus.PRUNED:
            return f"{self.description}; pruned, as it earned no weight"
        return self.description
