"""The TQC paper's settings: the default of every component, and the `paper` preset."""

NUM_CRITICS = 5
NUM_QUANTILES = 25
DROP_PER_CRITIC = 2
CRITIC_HIDDEN = (512, 512, 512)
ACTOR_HIDDEN = (256, 256)
LOG_STD_RANGE = (-20.0, 2.0)
LEARNING_RATE = 3e-4
BATCH_SIZE = 256
GAMMA = 0.99
TARGET_RATE = 0.005
BUFFER_SIZE = 1_000_000
INITIAL_ALPHA = 1.0
HUBER_THRESHOLD = 1.0

# For recurrent networks, which the paper does not cover.
RECURRENT_SIZE = 64
SEQUENCE_LENGTH = 32
BURN_IN = 8
