from .layer import VQC as VQC
