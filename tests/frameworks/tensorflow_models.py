"""Writes small Keras models with seeded weights, and TensorFlow's own results for them.

    python tests/frameworks/tensorflow_models.py FOLDER

It runs in TensorFlow's environment, which has no TVM.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

layers = tf.keras.layers


def cnn():
    image = tf.keras.Input((24, 24, 3), batch_size=1, name="x")
    stem = layers.ReLU(6.0)(layers.BatchNormalization()(layers.Conv2D(16, 3, 2, "same")(image)))
    block = layers.Conv2D(16, 1)(layers.DepthwiseConv2D(3, padding="same", activation="relu")(stem))
    joined = layers.Concatenate()([layers.Add()([stem, block]), layers.Conv2D(8, 1, activation="sigmoid")(stem)])
    features = layers.AveragePooling2D()(layers.Conv2D(16, 3)(layers.MaxPool2D()(joined)))
    return tf.keras.Model(image, layers.Dense(32)(layers.Flatten()(features)))


def lstm():
    sequence = tf.keras.Input((5, 8), batch_size=2, name="x")
    return tf.keras.Model(sequence, layers.Dense(8)(layers.LSTM(16)(sequence)))


def frozen(model):
    function = tf.function(model).get_concrete_function(tf.TensorSpec(model.input_shape, name="x"))
    graph = convert_variables_to_constants_v2(function, lower_control_flow=False).graph
    return graph.as_graph_def(add_shapes=True).SerializeToString()


def tflite(model, samples=None):
    """In int8, if there are `samples` to calibrate on."""
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if samples is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([x] for x in samples)
    return converter.convert()


def interpreted(content, x):
    interpreter = tf.lite.Interpreter(model_content=content)
    [output] = interpreter.get_signature_runner()(x=x).values()
    return output


def main(folder):
    tf.keras.utils.set_random_seed(0)
    for name, model in (("cnn", cnn()), ("lstm", lstm())):
        samples = np.random.default_rng(0).normal(size=(16, *model.input_shape)).astype("float32")
        results = {"samples": samples, "float": model(samples[0]).numpy()}
        (folder / f"{name}.pb").write_bytes(frozen(model))
        if name == "cnn":
            model.save(folder / "cnn.h5")
            (folder / "cnn.tflite").write_bytes(tflite(model))
            (folder / "cnn_int8.tflite").write_bytes(content := tflite(model, samples))
            results["int8"] = interpreted(content, samples[0])
        np.savez(folder / name, **results)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
