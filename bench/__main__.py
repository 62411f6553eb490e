import argparse
import importlib
import os
import pkgutil

import django


def main():
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "tests.settings")
    django.setup()
    from bench import cases
    from bench.lab import CASES, Lab

    for module in pkgutil.iter_modules(cases.__path__):
        importlib.import_module(f"{cases.__name__}.{module.name}")

    parser = argparse.ArgumentParser(
        "make bench ARGS=", description="Measure celery-resilient beside its peers."
    )
    parser.add_argument("cases", nargs="*", metavar="case", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3, help="interleaved runs of each contender")
    parser.add_argument("--scale", type=float, default=1, help="a factor on every case's size")
    parser.add_argument("--broker", choices=["redis", "rabbitmq"], default="redis")
    parser.add_argument("--database", choices=["postgres", "mariadb", "sqlite"], default="postgres")
    parser.add_argument("--peers", type=str.split, help='only these, as in "celery dbos"; "" for none')
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")

    with Lab(options) as lab:
        for name in options.cases or [name for name, function in CASES.items() if function.default]:
            print(f"{name}: {CASES[name].__doc__}", flush=True)
            for figure in CASES[name](lab):
                print(figure, flush=True)


main()
