"""The `TFLITE_METADATA` flatbuffer, from which MediaPipe reads the labels and input scaling.

Field indices and enum values are those of MediaPipe's `metadata_schema.fbs`. Its generated classes
come only with the whole `mediapipe` package.
"""

import flatbuffers
import numpy as np

from coshkeras.export.metadata import LABELS_FILE, OUTPUT_NAMES, ExportMetadata

METADATA_NAME = "TFLITE_METADATA"
_FEATURE_PROPERTIES, _IMAGE_PROPERTIES, _RGB = 1, 2, 1
_NORMALIZATION_OPTIONS, _TENSOR_AXIS_LABELS = 1, 2


def build_metadata(description: ExportMetadata, output_count: int) -> bytes:
    """Return the metadata of a classifier of RGB images."""
    builder = flatbuffers.Builder()

    def add_table(references: dict[int, int], enums: dict[int, int] | None = None) -> int:
        """Add a table, given its fields' values by index."""
        builder.StartObject(8)
        for index, offset in references.items():
            builder.PrependUOffsetTRelativeSlot(index, offset, 0)
        for index, value in (enums or {}).items():
            builder.PrependUint8Slot(index, value, 0)
        return int(builder.EndObject())

    def add_list(*tables: int) -> int:
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return int(builder.EndVector())

    def add_tensor(name: str, content_type: int, properties: int, extra: dict[int, int]) -> int:
        content = add_table({1: properties}, {0: content_type})
        return add_table({0: builder.CreateString(name), 3: content, **extra})

    # MediaPipe computes (pixel - mean) / std for a float input.
    mean, std = np.array([[-description.offset], [1]], "float32") / np.float32(description.gain)
    options = add_table({0: builder.CreateNumpyVector(mean), 1: builder.CreateNumpyVector(std)})
    process_units = add_list(add_table({1: options}, {0: _NORMALIZATION_OPTIONS}))
    images = add_tensor("images", _IMAGE_PROPERTIES, add_table({}, {0: _RGB}), {4: process_units})
    label_files = add_list(
        add_table({0: builder.CreateString(LABELS_FILE)}, {2: _TENSOR_AXIS_LABELS})
    )
    outputs = [
        add_tensor(name, _FEATURE_PROPERTIES, add_table({}), {} if index else {6: label_files})
        for index, name in enumerate(OUTPUT_NAMES[:output_count])
    ]
    subgraphs = add_list(add_table({2: add_list(images), 3: add_list(*outputs)}))
    builder.Finish(add_table({3: subgraphs, 7: builder.CreateString("1.0.0")}), b"M001")
    return bytes(builder.Output())
