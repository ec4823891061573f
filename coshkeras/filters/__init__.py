"""Constants computed with NumPy, SciPy and PyWavelets."""

from coshkeras.filters.compact_shearlets import compact_shearlets
from coshkeras.filters.fourier_bessel import fourier_bessel_bases
from coshkeras.filters.shearlets import ShearletBank
from coshkeras.filters.tensor_train import tt_svd

__all__ = ["ShearletBank", "compact_shearlets", "fourier_bessel_bases", "tt_svd"]
