from abreast.render.suites import report as report
