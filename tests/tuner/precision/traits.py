from tuner.backends.ort import precision as onnxruntime
from tuner.backends.trt import precision as tensorrt
from tuner.settings.table import Settings

ORT, TRT = (module.precision_traits(Settings()) for module in (onnxruntime, tensorrt))
