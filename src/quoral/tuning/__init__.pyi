from .api import compare as compare
from .api import recorded_answers as recorded_answers
from .api import tune as tune
from .batches import BatchComparison as BatchComparison
from .panels import Panel as Panel
from .report import Score as Score
from .report import Tuning as Tuning
from .svg import plot as plot
