"""The code for which each built-in name stands. Any other code in its file makes another extension."""

SHIPPED = {
    "router": {
        "attention": "1f5bdaf15bd48729",
        "dynamic": "71092fdd1a3d7533",
        "em": "7b8cf59c45ee7348",
        "inverted": "8aaa9499921145aa",
        "none": "f380cce2eaf573dd",
        "self": "a50cf1882739e3a5",
        "static": "b815efaf886d8893",
        "vb": "655916d20fac8a35",
    },
    "dataset": {
        "affnist": "0d9fe573300fb4d6",
        "affnist-synth": "87c5dec37292a220",
        "cifar10": "e2ed51b6284a9273",
        "digits": "77eec47cfaa6abf8",
        "fashion-mnist": "ed8c4804dab58a3c",
        "mnist": "28e0363dc3960b3b",
        "multimnist": "1ec2149d75925ea9",
        "smallnorb": "6f72bff4c2dfdc2b",
        "smallnorb-azimuth": "d0a12bf07777c1ed",
        "smallnorb-elevation": "20499d3a8117c4e4",
        "svhn": "c8dcc87a6a7b2e2f",
    },
    "backbone": {"conv": "63714ed1b0a8e70d", "resnet": "8a66efc4c42756bb"},
    "model": {
        "capsnet": "fa6f9e99460d6e4a",
        "cnn": "0d617a107df2f35b",
        "cnn-matched": "4a73150b02c8e0fd",
        "matrix": "e8308d8f94e6833e",
    },
    "loss": {"cross-entropy": "7e8048065b198b90", "margin": "bf800ad09b22ef72", "spread": "f9c3e6473fbd8c8c"},
    "optimiser": {"adam": "dc104c2c300fc690", "adamw": "08a0ef232e3dcf78", "sgd": "8c6610b401728729"},
    "probe": {
        "blur": "37833d1f2d832702",
        "contrast": "f0400f203875a895",
        "couplings": "a01a03342734a544",
        "fgsm": "05fd5b04fc26bf12",
        "noise": "b44337bdc93f6dab",
        "occlusion": "396a323b879f2467",
        "pgd": "e2deb714d0dc013e",
        "rotation": "e34581fe162fc655",
        "shuffle": "d0efd300b55bc76a",
        "transfer": "741220da92c9603c",
        "vote-attack": "ce21dd94606b4308",
    },
}

# What all probes share, by the fingerprint of these files. Results of different versions never pool.
PROBE_FILES, PROBE_VERSIONS = ("probe.py", "attacks.py"), {"7cdabeb39ef0a46d": "1"}
