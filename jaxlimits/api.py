"""Every public name. The package hands them out from here on first use."""

from jaxlimits import examples
from jaxlimits.errors import ConvergenceError, ImproperPosteriorError, JaxlimitsError
from jaxlimits.formats.load import load, load_patchset
from jaxlimits.inference.limits import interval, posterior, upper_limit
from jaxlimits.inference.posterior import Posterior
from jaxlimits.inference.results import Interval, Limit
from jaxlimits.inference.single_channel import counting_limits
from jaxlimits.model.channels import Background, Channel, Signal
from jaxlimits.model.combination import combine
from jaxlimits.model.counting import counting
from jaxlimits.model.custom import CustomModel
from jaxlimits.model.model import Model
from jaxlimits.model.modifiers import Factor, Formula, LnN, NormSys, PerBin, Shape
from jaxlimits.model.parameters import Correlation, Parameter
from jaxlimits.priors.families import (
    Beta,
    Free,
    Gamma,
    LogNormal,
    Mixture,
    Normal,
    SplitNormal,
    TruncatedNormal,
    Uniform,
)
from jaxlimits.priors.readings import prior_from_estimate
from jaxlimits.priors.signal import Correlated, JointPrior, Uncorrelated
from jaxlimits.report import plot
from jaxlimits.report.hepdata import export_hepdata
from jaxlimits.report.inspection import inspect
from jaxlimits.report.storage import load_result
from jaxlimits.studies import coverage
from jaxlimits.studies.check import check
from jaxlimits.studies.cutoff import cutoff_study
from jaxlimits.studies.differentiable import differentiable_limit
from jaxlimits.studies.expected import Expected, asimov_limit, expected_limit
from jaxlimits.studies.impacts import impacts
from jaxlimits.studies.projection import projection
from jaxlimits.studies.robustness import alternative_priors, robustness
from jaxlimits.studies.scan import scan
from jaxlimits.studies.scan_result import Scan

__all__ = [
    "Background",
    "Beta",
    "Channel",
    "ConvergenceError",
    "Correlated",
    "Correlation",
    "CustomModel",
    "Expected",
    "Factor",
    "Formula",
    "Free",
    "Gamma",
    "ImproperPosteriorError",
    "Interval",
    "JaxlimitsError",
    "JointPrior",
    "Limit",
    "LnN",
    "LogNormal",
    "Mixture",
    "Model",
    "NormSys",
    "Normal",
    "Parameter",
    "PerBin",
    "Posterior",
    "Scan",
    "Shape",
    "Signal",
    "SplitNormal",
    "TruncatedNormal",
    "Uncorrelated",
    "Uniform",
    "alternative_priors",
    "asimov_limit",
    "check",
    "combine",
    "counting",
    "counting_limits",
    "coverage",
    "cutoff_study",
    "differentiable_limit",
    "examples",
    "expected_limit",
    "export_hepdata",
    "impacts",
    "inspect",
    "interval",
    "load",
    "load_patchset",
    "load_result",
    "plot",
    "posterior",
    "prior_from_estimate",
    "projection",
    "robustness",
    "scan",
    "upper_limit",
]
