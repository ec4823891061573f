"""The C99 sources of a TFLite Micro export: the model array, camera input and a self-test."""

import re
from fractions import Fraction
from itertools import batched
from pathlib import Path
from string import Template

import numpy as np

from coshkeras.export.flatbuffer import read_graph
from coshkeras.export.footprint import Footprint
from coshkeras.export.formats.micro import build_runner
from coshkeras.export.metadata import ExportMetadata

SOURCE_SUFFIXES = (".c", ".h")
SOURCE_BANNER = "/* An image classifier for TFLite Micro, written by coshkeras. */"
# The resolver methods whose names are not the opcode in title case.
_RESOLVER_METHODS = {"BATCH_MATMUL": "BatchMatMul", "PADV2": "PadV2"}
_SELF_TEST_CANDIDATES = 8

_HEADER = """\
$banner
#ifndef ${NAME}_H_
#define ${NAME}_H_

/* The input is int8, by row, then column, then channel. Each value is the pixel minus 128. */
#define ${NAME}_HEIGHT $height
#define ${NAME}_WIDTH $width
#define ${NAME}_CHANNELS $channels
#define ${NAME}_CLASSES $class_count
#define ${NAME}_OP_COUNT $op_count

/* An int8 output q represents (q - ZERO_POINT) * SCALE. The outputs are $output_type. */
#define ${NAME}_OUTPUT_SIZE $output_size
#define ${NAME}_OUTPUT_SCALE $output_scale
#define ${NAME}_OUTPUT_ZERO_POINT ($output_zero_point)
$novelty_macros
/* This includes the scratch buffers of CMSIS-NN and ESP-NN. Align the arena to 16 bytes. */
#ifdef ESP_PLATFORM
#include "sdkconfig.h"
#endif
#if !defined(CONFIG_IDF_TARGET_ESP32S3) && !defined(CONFIG_IDF_TARGET_ESP32P4)
#define ${NAME}_ARENA_SIZE $arena
#elif defined(CONFIG_IDF_TARGET_ESP32S3)
#define ${NAME}_ARENA_SIZE $ESP32S3
#else
#define ${NAME}_ARENA_SIZE $ESP32P4
#endif

#ifdef __cplusplus
extern "C" {
#endif
extern const unsigned char ${name}_tflite[];
extern const unsigned int ${name}_tflite_len;
$camera_declarations
#ifndef ${NAME}_NO_SELF_TEST
/* Copy the input to the input tensor and invoke the model. The function returns the largest
   difference from the expected output, which is 0 with kernels that round as the reference does. */
extern const signed char ${name}_self_test_input[$input_size];
extern const signed char ${name}_self_test_output[$output_size];
int ${name}_get_self_test_error(const signed char* output);
#endif
#ifdef __cplusplus
}

/* Call this with a tflite::MicroMutableOpResolver<${NAME}_OP_COUNT>. */
template <typename Resolver>
void ${name}_add_ops(Resolver& resolver) {
$ops
}
#endif

/* In UTF-8, in the order of the outputs. */
static const char* const ${name}_class_names[] = {
$class_names
};

static inline const char* ${name}_class_name(int index) { return ${name}_class_names[index]; }

#endif
"""
_NOVELTY_MACROS = """
/* The second output is one int8 value. From THRESHOLD up, the image is out of distribution. */
#define ${NAME}_NOVELTY_SCALE $novelty_scale
#define ${NAME}_NOVELTY_ZERO_POINT ($novelty_zero_point)
#define ${NAME}_NOVELTY_THRESHOLD ($novelty_threshold)
"""
_SOURCE = """\
$banner
#ifdef __cplusplus
extern "C" {
#endif

extern const unsigned char ${name}_tflite[];
extern const unsigned int ${name}_tflite_len;

#if defined(__GNUC__)
__attribute__((aligned(16)))
#elif defined(__cplusplus)
alignas(16)
#else
_Alignas(16)
#endif
const unsigned char ${name}_tflite[] = {
$model_bytes
};
const unsigned int ${name}_tflite_len = $model_size;
$camera_definitions
#ifndef ${NAME}_NO_SELF_TEST
extern const signed char ${name}_self_test_input[$input_size];
extern const signed char ${name}_self_test_output[$output_size];

const signed char ${name}_self_test_input[$input_size] = {
$self_test_input
};
const signed char ${name}_self_test_output[$output_size] = {
$self_test_output
};

int ${name}_get_self_test_error(const signed char* output) {
  int max_error = 0;
  for (long i = 0; i < $output_size; ++i) {
    int error = output[i] - ${name}_self_test_output[i];
    if (error < 0) error = -error;
    if (error > max_error) max_error = error;
  }
  return max_error;
}
#endif

#ifdef __cplusplus
}
#endif
"""
_PIXEL_FORMATS = """
/* Frame formats. LE stores the low byte of a pixel first, and BE the high byte, which has red. */
enum {
  ${NAME}_GREY, ${NAME}_RGB888, ${NAME}_BGR888, ${NAME}_RGB565_LE, ${NAME}_RGB565_BE
};
"""
_CAMERA_DECLARATIONS = """$pixel_formats
/* Fill the input tensor from a frame. This crops its centre to the training images' aspect ratio,
   $aspect_width:$aspect_height, and resizes that with their anti-aliased bicubic filter.
   row_bytes is the distance between rows, or 0 if they are contiguous. The frame must not overlap
   the input. Returns 0, or -1 if an argument is invalid or a side is over 16384. */
int ${name}_fill_input(const unsigned char* frame, int width, int height, long row_bytes,
    int format, signed char* input);
"""
# It filters each source column vertically, then adds the result to the output columns that overlap
# it. That reads each pixel four times, and needs only one row of sums.
_CAMERA_DEFINITIONS = """
#ifndef ${NAME}_H_$pixel_formats#endif

/* 256 times the bicubic filter, at distances from 0 to 2 in steps of 1/64. */
static const short ${name}_cubic[129] = {
$cubic_weights
};

/* An axis of `size` pixels and one of `other_size` pixels span the same length. Positions are in
   units of half a pixel, multiplied by the other axis's size, so they are exact integers. */
static long ${name}_get_weight(long index, long size, long other_index, long other_size) {
  long distance = (2 * index + 1) * other_size - (2 * other_index + 1) * size;
  long larger_size = size > other_size ? size : other_size;
  long step = ((distance < 0 ? -distance : distance) * 32 + larger_size / 2) / larger_size;
  return step < 128 ? ${name}_cubic[step] : 0;
}

/* Find the first and last pixels of the other axis that have a weight for the pixel `index`. */
static void ${name}_find_window(long index, long size, long other_size, long* first, long* last) {
  long centre = (2 * index + 1) * other_size, radius = 4 * (size > other_size ? size : other_size);
  *first = centre > radius ? (centre - radius) / (2 * size) : 0;
  *last = (centre + radius) / (2 * size);
  if (*last >= other_size) *last = other_size - 1;
}

static int ${name}_normalize_sum(long sum, long total_weight) {
  long value = sum > 0 ? (sum + total_weight / 2) / total_weight : 0;
  return value > 255 ? 255 : (int)value;
}

/* Decode a pixel into the model's channels. A grey model reads only values[0]. */
static void ${name}_decode_pixel(const unsigned char* pixel, int format, long values[3]) {
  if (format == ${NAME}_GREY) {
    values[0] = values[1] = values[2] = pixel[0];
    return;
  }
  if (format <= ${NAME}_BGR888) {
    values[0] = pixel[format == ${NAME}_RGB888 ? 0 : 2];
    values[1] = pixel[1];
    values[2] = pixel[format == ${NAME}_RGB888 ? 2 : 0];
  } else {
    int high = pixel[format == ${NAME}_RGB565_LE], low = pixel[format == ${NAME}_RGB565_BE];
    int red = high >> 3, green = (high & 7) << 3 | low >> 5, blue = low & 31;
    values[0] = red << 3 | red >> 2;
    values[1] = green << 2 | green >> 4;
    values[2] = blue << 3 | blue >> 2;
  }
#if $channels == 1
  values[0] = (19595 * values[0] + 38470 * values[1] + 7471 * values[2] + 32768) >> 16;
#endif
}

int ${name}_fill_input(const unsigned char* frame, int width, int height, long row_bytes,
    int format, signed char* input) {
  enum { HEIGHT = $height, WIDTH = $width, CHANNELS = $channels };
  const long aspect_width = $aspect_width, aspect_height = $aspect_height;
  long pixel_bytes = format == ${NAME}_GREY ? 1 : format <= ${NAME}_BGR888 ? 3 : 2;
  if (!frame || !input || format < 0 || format > ${NAME}_RGB565_BE) return -1;
  if (width < 1 || height < 1 || width > 16384 || height > 16384) return -1;
  if (row_bytes == 0) row_bytes = width * pixel_bytes;
  if (row_bytes < width * pixel_bytes) return -1;

  long columns = (height * aspect_width + aspect_height / 2) / aspect_height;
  long rows = (width * aspect_height + aspect_width / 2) / aspect_width;
  columns = columns > width ? width : columns < 1 ? 1 : columns;
  rows = rows > height || columns < width ? height : rows < 1 ? 1 : rows;
  frame += (height - rows) / 2 * row_bytes + (width - columns) / 2 * pixel_bytes;

  for (long y = 0; y < HEIGHT; ++y) {
    long sums[WIDTH][CHANNELS + 1] = {{0}}; /* The last entry is the total weight. */
    long first_row, last_row, first_x, last_x;
    ${name}_find_window(y, HEIGHT, rows, &first_row, &last_row);
    for (long column = 0; column < columns; ++column) {
      long column_sums[CHANNELS + 1] = {0}, values[3];
      for (long row = first_row; row <= last_row; ++row) {
        long weight = ${name}_get_weight(y, HEIGHT, row, rows);
        ${name}_decode_pixel(frame + row * row_bytes + column * pixel_bytes, format, values);
        for (int c = 0; c < CHANNELS; ++c) column_sums[c] += weight * values[c];
        column_sums[CHANNELS] += weight;
      }
      for (int c = 0; c < CHANNELS; ++c) {
        values[c] = ${name}_normalize_sum(column_sums[c], column_sums[CHANNELS]);
      }
      ${name}_find_window(column, columns, WIDTH, &first_x, &last_x);
      for (long x = first_x; x <= last_x; ++x) {
        long weight = ${name}_get_weight(column, columns, x, WIDTH);
        for (int c = 0; c < CHANNELS; ++c) sums[x][c] += weight * values[c];
        sums[x][CHANNELS] += weight;
      }
    }
    for (long x = 0; x < WIDTH; ++x) {
      for (int c = 0; c < CHANNELS; ++c) {
        *input++ = (signed char)(${name}_normalize_sum(sums[x][c], sums[x][CHANNELS]) - 128);
      }
    }
  }
  return 0;
}
"""


def generate_sources(
    path: Path,
    content: bytes,
    description: ExportMetadata,
    footprint: Footprint,
    aspect_ratio: float | None,
    images: np.ndarray,
) -> dict[Path, str]:
    """Return the C file and the header for the model `content`.

    Args:
        path: The `.tflite` file. Its stem is the prefix of every identifier.
        content: The flatbuffer.
        description: Its input and output.
        footprint: Its arena sizes.
        aspect_ratio: The width/height to which frames are cropped. Defaults to the input's.
        images: Candidates for the self-test's input.
    """
    name = re.sub(r"[^a-z0-9]+", "_", path.stem.lower()).strip("_")
    name = name if name[:1].isalpha() else f"model_{name}".rstrip("_")
    graph, (height, width, channels) = read_graph(content), description.shape
    opcodes = sorted({op.opcode for op in graph.ops})
    methods = [_RESOLVER_METHODS.get(opcode, opcode.title().replace("_", "")) for opcode in opcodes]
    ratio = aspect_ratio or width / height
    # This bounds both terms, and with them the products in the crop.
    aspect = Fraction(min(ratio, 1 / ratio)).limit_denominator(4096) ** (-1 if ratio > 1 else 1)

    # The least confident prediction is the most sensitive to a faulty kernel.
    inputs = description.preprocess_images(images[:: -(-len(images) // _SELF_TEST_CANDIDATES)])
    outputs = build_runner(content, footprint.arena_bytes)(inputs).reshape(len(inputs), -1)
    index = outputs.max(axis=1).argmin()
    fields = {
        "banner": SOURCE_BANNER,
        "name": name,
        "NAME": name.upper(),
        "height": height,
        "width": width,
        "channels": channels,
        "aspect_width": aspect.numerator,
        "aspect_height": aspect.denominator,
        "class_count": len(description.class_names),
        "class_names": "\n".join(f"  {_quote_string(x)}," for x in description.class_names or [""]),
        "op_count": len(methods),
        "ops": "\n".join(f"  resolver.Add{method}();" for method in methods),
        "arena": footprint.arena_bytes,
        **footprint.chip_arena_bytes,
        "input_size": inputs[index].size,
        "output_size": outputs.shape[1],
        "output_type": description.outputs,
        "output_scale": f"{float(graph.output.scale):.9e}f",
        "output_zero_point": graph.output.zero_point,
        "model_size": len(content),
        "model_bytes": _format_array(np.frombuffer(content, "uint8"), "#04x"),
        "cubic_weights": _format_array(np.rint(256 * _compute_cubic(np.arange(129) / 64))),
        "self_test_input": _format_array(inputs[index]),
        "self_test_output": _format_array(
            np.rint(outputs[index] / graph.output.scale) + graph.output.zero_point
        ),
    }
    fields["novelty_macros"] = "".join(
        Template(_NOVELTY_MACROS).substitute(
            fields,
            novelty_scale=f"{float(novelty.scale):.9e}f",
            novelty_zero_point=novelty.zero_point,
            novelty_threshold=novelty.zero_point + int(1 / novelty.scale) + 1,
        )
        for novelty in graph.extra_outputs
    )
    fields["pixel_formats"] = Template(_PIXEL_FORMATS).substitute(fields)
    for key, template in (
        ("declarations", _CAMERA_DECLARATIONS),
        ("definitions", _CAMERA_DEFINITIONS),
    ):
        fields[f"camera_{key}"] = (
            Template(template).substitute(fields) if channels in (1, 3) else ""
        )
    templates = zip(SOURCE_SUFFIXES, (_SOURCE, _HEADER), strict=True)
    return {
        path.with_suffix(suffix): Template(text).substitute(fields) for suffix, text in templates
    }


def _compute_cubic(x: np.ndarray) -> np.ndarray:
    """Evaluate Pillow's bicubic filter, Keys's with a = -0.5, at distances from 0 to 2."""
    return np.where(x < 1, (1.5 * x - 2.5) * x**2 + 1, -0.5 * (x - 1) * (x - 2) ** 2)


def _format_array(values: np.ndarray, spec: str = "d") -> str:
    rows = batched(values.ravel().astype(int).tolist(), 16, strict=False)
    return "\n".join(" " + "".join(f" {value:{spec}}," for value in row) for row in rows)


def _quote_string(text: str) -> str:
    """Return a C literal. Octal escapes end after three digits, and `?` could start a trigraph."""
    encoded = text.encode(errors="replace")
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in encoded)
    return f'"{"".join(escaped)}"'
