class Preprocess:
    """It changes nothing, but a transformer must leave the answers to the predictor."""
