#include "clients/cli/checkpoint_text.h"

#include <cmath>

#include "base/text.h"
#include "clients/cli/sticking_text.h"
#include "clients/cli/table.h"

namespace unstick::cli {
namespace {

std::string Paragraph(const std::string& text) { return "\n" + Wrapped(text); }

std::string LeftOutText(const std::vector<std::string>& tensors,
                        uint64_t non_finite) {
  std::string text;
  if (non_finite > 0) {
    text += Paragraph(
        fmt::format("Left out as NaN or infinite: {}. A sidecar refuses such "
                    "masters.",
                    Counted(non_finite, "weight")));
  }
  if (tensors.empty()) return text;
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const std::string& name : tensors) names.push_back(Quoted(name));
  return text +
         Paragraph(fmt::format(
             "Left out as kept, or not fp32, bf16, fp16 or block fp8: {}.",
             JoinSome(names)));
}

// "7.6", "122", "1,024", "3.2e+20"
std::string Amount(double value) {
  if (value >= 10 && value < 1e12) return Grouped(std::llround(value));
  return fmt::format("{:.2g}", value);
}

std::string Steps(double steps) {
  return steps < 10 ? fmt::format("{:.0f}", steps) : Amount(steps);
}

std::string MedianSentence(const UpdateAtWeight& median) {
  const std::string start =
      fmt::format("At the median weight, {:.3g}, a bf16 step is {:.2e}",
                  median.weight, median.bf16_step);
  if (median.steps == 1) return start + ", and the update registers at once.";
  return fmt::format(
      "{}, and the update is {} times smaller than the half step that nearest "
      "rounding needs. With fp32 masters, nearest rounding would first show "
      "it after {} steps in one direction. Stochastic rounding moves that "
      "weight with probability {} at each step.",
      start, Amount(median.too_small), Steps(median.steps),
      Percent(median.probability));
}

std::string Fp8Text(const Forecast& forecast) {
  const UpdateOutlook& fp8 = forecast.fp8;
  if (!fp8.median) return "";
  const std::string figures = fmt::format(
      "would lose the update in {} of the {} weights of the linear layers, and "
      "the median one would need {} steps in one direction to move.",
      Percent(fp8.stuck), Grouped(fp8.weights), Steps(fp8.median->steps));
  if (forecast.starts_in_fp8) {
    return Paragraph(
        "These weights lie on the fp8 grid. An engine that quantizes them for "
        "itself " +
        figures + " Serve them in the format fp8.");
  }
  return Paragraph(
      "Started from an fp8 copy of this checkpoint, an engine that quantizes "
      "for itself " +
      figures +
      " Started from this one, the weights lie between the fp8 values, so the "
      "update arrives in sum, but trainer and engine differ.");
}

std::string QuantileTable(const UpdateOutlook& outlook) {
  std::vector<Row> rows = {{"QUANTILE", "WEIGHT", "BF16 STEP", "TOO SMALL BY",
                            "STEPS TO SHOW", "STOCHASTIC"}};
  for (const auto& [percent, at] : outlook.quantiles) {
    rows.push_back({fmt::format("{}%", percent),
                    fmt::format("{:.3g}", at.weight),
                    fmt::format("{:.2e}", at.bf16_step),
                    at.steps > 1 ? Amount(at.too_small) + " times" : "-",
                    Steps(at.steps), Percent(at.probability)});
  }
  return "\n" + Table(rows, "r");
}

std::string PartTable(const Forecast& forecast) {
  if (forecast.parts.empty()) return "";
  std::vector<Row> rows = {{PartHeading(forecast.detail), "WEIGHTS", "STUCK",
                            "MEDIAN WEIGHT", "MEDIAN STEPS"}};
  for (const auto& [name, outlook] : forecast.parts) {
    const auto& median = outlook.median;
    rows.push_back({Printable(name), Grouped(outlook.weights),
                    Percent(outlook.stuck),
                    median ? fmt::format("{:.3g}", median->weight) : "-",
                    median ? Steps(median->steps) : "-"});
  }
  return "\n" + Table(rows, "lr");
}

std::string PartTable(const Comparison& comparison) {
  if (comparison.parts.empty()) return "";
  const std::string heading = PartHeading(comparison.options.detail);
  std::vector<Row> rows = {comparison.masters
                               ? WithStickingHeadings({heading, "WEIGHTS"})
                               : Row{heading, "WEIGHTS", "CHANGED"}};
  for (const v1::Part& part : comparison.parts) {
    const v1::Sticking& figures = part.sticking();
    Row row = {Printable(part.name()), Grouped(figures.weights())};
    if (comparison.masters) {
      row = WithStickingCells(row, figures);
    } else {
      row.push_back(figures.weights() > 0 ? Percent(figures.master_moved())
                                          : "-");
    }
    rows.push_back(row);
  }
  return "\n" + Table(rows, "lr") + (comparison.masters ? kStickingLegend : "");
}

std::string RoundingSentence(const Comparison& comparison) {
  const Rounding& rounding = comparison.rounding;
  if (rounding.mode == Mode::kNearest) {
    return "Add `--mode stochastic` to see what Unstick would serve.";
  }
  std::string how = fmt::format("Mode {}", ModeName(rounding.mode));
  if (rounding.mode != Mode::kFp16) {
    how += fmt::format(" with seed {}", rounding.seed);
  }
  if (rounding.mode == Mode::kStochastic) {
    how += fmt::format(", at steps {} and {},", comparison.options.before_step,
                       comparison.options.after_step);
  }
  return fmt::format(
      "{} would serve {} of those unchanged, and deliver {:.3f} of the update.",
      how, Percent(comparison.model.stuck()),
      comparison.model.update_delivered());
}

const char* NearestVerdict(const v1::Sticking& model) {
  if (model.update_delivered_nearest() < 0.9) {
    return "So an engine that gets the usual cast misses part of what the "
           "trainer has learnt, until the masters have moved further.";
  }
  if (model.stuck_nearest() > 0.5) {
    return "So the usual cast delivers the update in sum, but through a few "
           "weights that jump a whole bf16 step.";
  }
  return "So the masters have moved far enough for the usual cast.";
}

std::string MastersText(const Comparison& comparison) {
  const v1::Sticking& model = comparison.model;
  std::string text = Wrapped(fmt::format(
      "{} of the {} weights moved. Nearest rounding to bf16 would serve {} of "
      "those unchanged, and deliver {:.3f} of the update, where 1 is all of "
      "it. {}",
      Percent(model.master_moved()), Grouped(model.weights()),
      Percent(model.stuck_nearest()), model.update_delivered_nearest(),
      NearestVerdict(model)));
  text += Paragraph(RoundingSentence(comparison));
  if (comparison.narrow == 0) return text;
  return text + Paragraph(fmt::format(
                    "{} of the weights are stored in 16 bits, and count as "
                    "served as they are.",
                    Grouped(comparison.narrow)));
}

std::string RoundedText(const v1::Sticking& model) {
  std::string text = Wrapped(fmt::format(
      "{} of the {} weights changed at all. These checkpoints hold 16-bit or "
      "8-bit "
      "values, so they cannot show an update that was rounded away.",
      Percent(model.master_moved()), Grouped(model.weights())));
  if (model.master_moved() > 0.5) return text;
  return text +
         Paragraph(
             "If the small weights changed and the large ones did not, the "
             "updates are too small for 16 bits. An optimizer that rounds "
             "these very weights to nearest has lost the rest: give it fp32 "
             "masters. If they were cast from fp32 masters, the rest waits "
             "there and no engine sees it: compare those masters instead.");
}

}  // namespace

std::string ForecastText(const Forecast& forecast) {
  const UpdateOutlook& model = forecast.model;
  std::string text = Wrapped(fmt::format(
      "With bf16 masters, {} of the {} weights could not register an update "
      "of {:g}, which is about how far Adam moves a weight at that learning "
      "rate.",
      Percent(model.stuck), Grouped(model.weights), forecast.lr));
  if (model.median) text += Paragraph(MedianSentence(*model.median));
  text += QuantileTable(model) + PartTable(forecast);
  if (model.stuck > 0) {
    text += Paragraph(
        "Keep the masters in fp32, and serve them with stochastic rounding.");
  }
  if (model.stuck_fp32 > 0) {
    text += Paragraph(fmt::format(
        "For {} of the weights, the update is too small even for fp32 masters.",
        Percent(model.stuck_fp32)));
  }
  return text + Fp8Text(forecast) +
         LeftOutText(forecast.left_out, model.non_finite);
}

std::string ComparisonText(const Comparison& comparison) {
  const v1::Sticking& model = comparison.model;
  const std::string left_out =
      LeftOutText(comparison.left_out, model.non_finite());
  if (model.master_moved() == 0) {
    return Wrapped(fmt::format(
               "None of the {} weights changed. Either the optimizer did not "
               "step, or it trained adapters that are not in these "
               "checkpoints{}.",
               Grouped(model.weights()),
               comparison.masters
                   ? ""
                   : ", or every update was too small for 16 bits")) +
           left_out;
  }
  std::string text =
      comparison.masters ? MastersText(comparison) : RoundedText(model);
  if (!comparison.parts.empty()) return text + PartTable(comparison) + left_out;
  if (comparison.masters) text += UpdateSizeText(model, "the update");
  return text + BinadeText(model, comparison.masters) + left_out;
}

}  // namespace unstick::cli
