"""Writes a model's trees in LightGBM's own form, to look at them with its tools.

    python examples/to_lightgbm.py my-model my-model/lightgbm.json.gz

The file holds, for each algorithm, a list of [stage, text]. Stage 0 is the coarse trees and 1 the fine ones.
Each text is a `model_str` of `lightgbm.Booster`, and their predictions add up.
"""

import argparse
import gzip
import json
import sys
from pathlib import Path

from algosel import AlgoselError
from algosel.model.choice import features, store
from algosel.problem import DIRECTIONS


def tree_text(forest, root):
    # LightGBM numbers splits from 0 up, and leaves from -1 down.
    nodes, splits, leaves, children = [root], [], [], []
    for node in nodes:
        if step := int(forest.step[node]):
            splits.append(node)
            children.append((node + step, node + step + 1))
            nodes += children[-1]
        else:
            leaves.append(node)
    index = {node: at for at, node in enumerate(splits)} | {node: ~at for at, node in enumerate(leaves)}
    count = {node: int(forest.count[node]) for node in leaves}
    for node, (left, right) in zip(splits[::-1], children[::-1], strict=True):
        count[node] = count[left] + count[right]
    entries = {
        "num_leaves": [len(leaves)],
        "num_cat": [0],
        "split_feature": forest.feature[splits].tolist(),
        "split_gain": [1] * len(splits),  # not stored; LightGBM's importances count only splits that gain
        "threshold": forest.number[splits].tolist(),
        "decision_type": [2] * len(splits),
        "left_child": [index[left] for left, _ in children],
        "right_child": [index[right] for _, right in children],
        "leaf_value": forest.number[leaves].tolist(),
        "leaf_count": [count[node] for node in leaves],
        "internal_count": [count[node] for node in splits],
    }
    return "".join(f"{name}={' '.join(map(str, values))}\n" for name, values in entries.items())


def model_text(forest, roots):
    names = features.NAMES
    head = (
        f"tree\nversion=v4\nnum_class=1\nnum_tree_per_iteration=1\nlabel_index=0\n"
        f"max_feature_idx={len(names) - 1}\nfeature_names={' '.join(names)}\n"
        f"feature_infos={' '.join(['none'] * len(names))}\n\n"
    )
    trees = (f"Tree={number}\n{tree_text(forest, root)}\n\n" for number, root in enumerate(roots))
    return f"{head}{''.join(trees)}end of trees\n"


def stages(forest):
    both = forest.roots[0, : forest.coarse_trees], forest.roots[0, forest.coarse_trees :]
    return [[stage, model_text(forest, own[own > 0].tolist())] for stage, own in enumerate(both) if own.any()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--direction", choices=DIRECTIONS, default="forward")
    options = parser.parse_args()
    try:
        model, texts = store.load(options.model), {}
        for each in model.description.of_direction(options.direction):
            trees = model.trees_of(each.signature, counted=True)
            texts[each.name] = stages(trees) if trees else []
        options.out.write_bytes(gzip.compress(json.dumps(texts).encode(), 6))
    except (AlgoselError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
