"""Scripts with state that a second pass could disturb: keras_habits.py PACKAGE [NAME ...].

Each runs alone and then recorded, from the same seed. It prints a line for each one that went wrong.
"""

import importlib
import random
import sys

import numpy as np

import divergence

keras = importlib.import_module(sys.argv[1])
L, ON_TENSORFLOW, IS_KERAS_2 = keras.layers, keras.backend.backend() == "tensorflow", sys.argv[1] != "keras"
tf = sys.modules.get("tensorflow")
X, Y = (np.random.RandomState(0).normal(size=size).astype("float32") for size in ((4, 3, 2), (4, 2)))
HABITS = {}


def habit(applies=True):
    return lambda function: HABITS.setdefault(function.__name__, function) if applies else None


def fitted(model, x=X, **options):
    model.compile("sgd", "mse", **options)
    losses = model.fit(x, Y, batch_size=2, shuffle=False, verbose=0).history["loss"]
    return [losses, model.predict(x, batch_size=2, verbose=0), *model.get_weights()]


def called(model, x=X):
    return [model(x, training=True) for _ in range(2)] + model.losses


def around(layer):
    return keras.Sequential([L.Flatten(), L.Dense(2), layer])


def with_state():
    return keras.Sequential([keras.Input((3, 2), 2), L.LSTM(2, stateful=True)])


class Sampler(L.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = None if IS_KERAS_2 else keras.random.SeedGenerator(1)

    def call(self, x):
        self.add_loss(x[0, 0])
        if IS_KERAS_2:
            return x + tf.random.normal(tf.shape(x), dtype=x.dtype)
        return x + keras.random.normal(keras.ops.shape(x), dtype=x.dtype, seed=self.seeds)


class Unbuilt(keras.Model):
    def __init__(self, last):
        super().__init__()
        self.parts = [L.Flatten(), L.Dense(2), L.BatchNormalization(), last]

    def call(self, x, training=False):
        for part in self.parts:
            x = part(x)
        return x


class Counter(L.Layer):
    def __init__(self, trainable=False):
        super().__init__()
        self.count = tf.Variable(0.0, trainable=trainable)
        self.more = {"pair": (tf.Variable(1.0, trainable=False),)}

    def call(self, x):
        self.count.assign_add(1.0)
        self.more["pair"][0].assign(self.more["pair"][0] * 2)
        return x * tf.cast(self.count + self.more["pair"][0], x.dtype)


class Applies(L.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


@habit(ON_TENSORFLOW)
def stateful_fit():
    return fitted(with_state())


@habit()
def stateful_call():
    return called(with_state(), X[:2])


@habit(ON_TENSORFLOW)
def unbuilt_fit():
    return fitted(Unbuilt(Sampler()))


@habit(ON_TENSORFLOW)
def unbuilt_eager_fit():
    return fitted(Unbuilt(Sampler()), run_eagerly=True)


@habit(ON_TENSORFLOW)
def unbuilt_sequential_fit():
    return fitted(around(Sampler()))


@habit(ON_TENSORFLOW)
def own_step_that_calls_only_parts():
    class ByParts(Unbuilt):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.call(data[0]) ** 2)
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
            return {"loss": loss}

    return fitted(ByParts(Sampler()))


@habit()
def unbuilt_call():
    return called(Unbuilt(Sampler()))


@habit(ON_TENSORFLOW)
def unbuilt_call_that_draws_from_numpy():
    return called(Unbuilt(Applies(lambda x: x + 0 * np.random.uniform())))


@habit(not IS_KERAS_2)
def first_use_of_the_global_seed():
    def noisy(x):
        return x + keras.random.normal(x.shape) if x.shape[0] == 4 else x

    model = around(Applies(noisy))
    model.build((1, 3, 2))
    return called(model)


@habit(ON_TENSORFLOW)
def augmentation():
    changes = [L.RandomFlip(), L.RandomContrast(0.2), L.RandomRotation(0.1), L.GaussianNoise(0.1)]
    model = keras.Sequential([keras.Input((3, 2, 1)), *changes, L.Flatten(), L.Dense(2)])
    return called(model, X[..., None]) + fitted(model, X[..., None])


@habit(ON_TENSORFLOW)
def plain_variables():
    return fitted(around(Counter())) + called(around(Counter(trainable=True)))


@habit(ON_TENSORFLOW)
def state_outside_the_model():
    count, generator = tf.Variable(0.0), tf.random.Generator.from_seed(0)

    def change(x):
        count.assign_add(1.0)
        return x + 0 * tf.cast(generator.normal([]) + tf.random.gamma([], 1.0), x.dtype)

    return [*called(around(Applies(change))), count, generator.normal([]), tf.random.normal([])]


def bits(name):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    results = [*HABITS[name](), random.random(), np.random.uniform()]
    return [np.array(each.detach() if hasattr(each, "detach") else each).tobytes() for each in results]


for name in sys.argv[2:] or HABITS:
    alone = bits(name)
    with divergence.record(f"{name}.h5") as recorded:
        watched = bits(name)
    unseen = [item for item in recorded.result.unchecked if item.essential]
    if watched != alone or unseen or recorded.result.findings:
        print(name, "same bits:", watched == alone, unseen, recorded.result.findings)
print("done")
