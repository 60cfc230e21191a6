from tests.support.interpreter import repair_interpreter

repair_interpreter()
