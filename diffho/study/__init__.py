"""A task, a scanner, a reconstruction and an observer, joined and evaluated."""

from .dose import air_kerma, calibrated, ctdi, dose, dose_map, glandular_dose, scatter_to_primary
from .evaluation import Evaluation, auc, data_snr, efficiency, evaluate, snr, snr_squared
from .hounsfield import pixel_noise
from .images import difference_image, mean_image, sample_clutter, sample_data, sample_images
from .local import radial_signal_energy, with_roi_rule
from .spectra import noise_power_spectrum, task_transfer_function
from .stacking import stack
from .statistics import ROICovariance
from .study import Study
from .task import Task
from .variance import data_variance

__all__ = [
    "Evaluation",
    "ROICovariance",
    "Study",
    "Task",
    "air_kerma",
    "auc",
    "calibrated",
    "ctdi",
    "data_snr",
    "data_variance",
    "difference_image",
    "dose",
    "dose_map",
    "efficiency",
    "evaluate",
    "glandular_dose",
    "mean_image",
    "noise_power_spectrum",
    "pixel_noise",
    "radial_signal_energy",
    "sample_clutter",
    "sample_data",
    "sample_images",
    "scatter_to_primary",
    "snr",
    "snr_squared",
    "stack",
    "task_transfer_function",
    "with_roi_rule",
]
