"""The loop that researchers write by hand: a transformers model in the host's quickest dtype, with fused AdamW."""

from common import load_model, load_steps, packed, parser, stacked, train

ARRANGEMENTS = {"stacked": stacked, "packed": packed}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--rows", choices=ARRANGEMENTS, default="stacked")
    args = options.parse_args()
    model = load_model(args)
    batches = [ARRANGEMENTS[args.rows](rows) for rows in load_steps(args.inputs)]
    train(model, batches, lambda **batch: model(**batch).loss, args)


if __name__ == "__main__":
    main()
