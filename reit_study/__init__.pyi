from .data.datasets import load_data as load_data
from .data.parts import DataWarning as DataWarning
from .experiments.example import example as example
from .experiments.flops import full_count as full_count
from .experiments.flops import matrix_count as matrix_count
from .experiments.models import load_shipped as load_shipped
from .experiments.opening import open_study as open_study
from .experiments.speed import speed_ratios as speed_ratios
from .experiments.store import OutOfTime as OutOfTime
from .experiments.study import METHODS as METHODS
from .experiments.study import Study as Study
from .report import pictures as pictures
from .report import plots as plots
from .report import verdicts as verdicts
from .report import wording as wording
from .report.gains import Gains as Gains
from .report.gains import gains_by_seed as gains_by_seed
from .report.tables import show as show
from .report.trace import closest_calls as closest_calls
from .report.trace import luckiest as luckiest
from .report.trace import square_trace as square_trace
from .resources import reported as reported
from .settings.fields import METHOD_LABELS as METHOD_LABELS
from .settings.profiles import profile_settings as profile_settings
from .settings.variables import forget_settings as forget_settings

__version__: str
