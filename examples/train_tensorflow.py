"""Training 8-bit weights in TensorFlow, against the arithmetic of LiteRT's default delegate."""

import tensorflow as tf
from sklearn.datasets import load_digits

import samebits as sb

pixels, y = load_digits(return_X_y=True)
x = tf.constant(pixels / 16, tf.float32)
weights = tf.Variable(tf.zeros((64, 10)))


def logits():
    return x @ sb.fake_quantize(weights, sb.Dynamic("int8", symmetric=True), "litert-xnnpack")


@tf.function
def step():
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits()))
    weights.assign_sub(tape.gradient(loss, weights))


for _ in range(200):
    step()
print(f"accuracy {(logits().numpy().argmax(1) == y).mean():.2f}")
