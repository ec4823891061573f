"""Keras layers for fixed transforms, complex numbers and factorized weights."""

from coshkeras.layers.compact_shearlets import (
    CompactShearlets,
    OpponentColours,
    RootEnergy,
    ShearletStem,
)
from coshkeras.layers.complex import (
    ComplexActivation,
    ComplexConcatenate,
    ComplexDropout,
    ComplexFlatten,
    ComplexMaxPooling1D,
    ComplexMaxPooling2D,
    ComplexMaxPooling3D,
    ModReLU,
    RealToComplex,
)
from coshkeras.layers.convolutional import (
    ComplexConv1D,
    ComplexConv2D,
    ComplexConv2DTranspose,
    ComplexConv3D,
    DCFConv,
)
from coshkeras.layers.dense import ComplexDense, TTDense
from coshkeras.layers.normalization import ComplexBatchNormalization, ComplexLayerNormalization
from coshkeras.layers.phase_congruency import PhaseCongruency
from coshkeras.layers.preprocessing import AreaResizing, ImageScaling, SoftRoot
from coshkeras.layers.shearlet_frame import InverseShearletMRD, ShearletMRD
from coshkeras.layers.shearlets import CoShRem, ShearletConv2D
from coshkeras.layers.wavelets import HaarMRD, InverseWaveletMRD, WaveletMRD
from coshkeras.layers.wavpool import MicroWav, WavPool3D

__all__ = [
    "AreaResizing",
    "CoShRem",
    "CompactShearlets",
    "ComplexActivation",
    "ComplexBatchNormalization",
    "ComplexConcatenate",
    "ComplexConv1D",
    "ComplexConv2D",
    "ComplexConv2DTranspose",
    "ComplexConv3D",
    "ComplexDense",
    "ComplexDropout",
    "ComplexFlatten",
    "ComplexLayerNormalization",
    "ComplexMaxPooling1D",
    "ComplexMaxPooling2D",
    "ComplexMaxPooling3D",
    "DCFConv",
    "HaarMRD",
    "ImageScaling",
    "InverseShearletMRD",
    "InverseWaveletMRD",
    "MicroWav",
    "ModReLU",
    "OpponentColours",
    "PhaseCongruency",
    "RealToComplex",
    "RootEnergy",
    "ShearletConv2D",
    "ShearletMRD",
    "ShearletStem",
    "SoftRoot",
    "TTDense",
    "WavPool3D",
    "WaveletMRD",
]
