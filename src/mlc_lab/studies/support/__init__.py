"""When must generalisation happen? The support conditions of Wiedemer et al. (2023)."""

from mlc_lab.studies.support.checks import check_compositional_support, check_sufficient_support

__all__ = ["check_compositional_support", "check_sufficient_support"]
