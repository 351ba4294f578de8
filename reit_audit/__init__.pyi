from .attacks.attack import Attack as Attack
from .attacks.table import ATTACKS as ATTACKS
from .auditing.report import AuditReport as AuditReport
from .auditing.run import audit as audit
from .combining import worst_case as worst_case
from .comparison import compare as compare
from .evaluation import EvaluationWarning as EvaluationWarning
from .evaluation import accuracy_curve as accuracy_curve
from .evaluation import evaluate as evaluate
from .results import Result as Result
from .results import paired_difference as paired_difference
from .resuming import OutOfTime as OutOfTime

__version__: str
