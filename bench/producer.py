"""A process that sends jobs one by one: `MODULE TASK COUNT`."""

import sys
from importlib import import_module

import django

django.setup()
import_module("tests.project.app")
task = getattr(import_module(sys.argv[1]), sys.argv[2])
for number in range(int(sys.argv[3])):
    task.delay(number)
