"""The command line: which commands there are, how their options are parsed, and how progress is shown."""

COMMANDS = {
    "demo": "train ten devices on this machine, in under a minute",
    "init": "write an experiment and a model for your own data",
    "simulate": "simulate an experiment with TensorFlow Federated",
    "compare": "see whether federating beats training alone, or centrally",
    "rehearse": "run an experiment as a real fleet on this machine",
    "export": "compile an experiment into a plan for devices",
    "split": "write each client's data as a file for its device",
    "serve": "coordinate a fleet through a broker",
    "device": "join a fleet and train on this device's data",
    "status": "show who is online, training, slow or rejected, and why",
    "releases": "list the models that went into use on devices",
    "rollback": "put an earlier release back into use",
    "broker": "set up Mosquitto with TLS and a login for each device",
    "gateway": "serve the page on which phones join a fleet",
    "predict": "use a trained model, offline",
    "evaluate": "score a trained model on labelled data, offline",
    "package": "write a trained model for apps",
    "sweep": "simulate a grid of settings",
    "paper": "reproduce the tables of the FedAvg paper",
    "report": "draw runs on one HTML page",
}
