rankwise_library(perf_report COLD
  SOURCES axis.cpp bar_chart.cpp comparison_report.cpp footnotes.cpp html_report.cpp line_chart.cpp result_tables.cpp
          results_file.cpp scaling_charts.cpp summary.cpp svg_figure.cpp sweep_charts.cpp table.cpp
  USES perf_sweep)
