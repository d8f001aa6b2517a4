//! Draws the medians as bars: prompts on the left, generation on the right.

use super::results::{Results, Test, median};

const COLOURS: [&str; 5] = ["#d9480f", "#adb5bd", "#5c636a", "#74a9cf", "#2b6a9b"];
const PANEL_WIDTH: usize = 380;
const BAR_HEIGHT: usize = 15;

pub(super) fn draw(results: &Results) -> String {
    let (mut shapes, mut height) = (String::new(), 0);
    let spacing = 2 * PANEL_WIDTH / results.names.len().max(4);
    for (index, name) in results.names.iter().enumerate() {
        shapes += &(bar(16 + spacing * index, 12, 14.0, index) + &text(36 + spacing * index, 24, "", name));
    }
    for (panel, is_prompt) in [true, false].into_iter().enumerate() {
        let tests: Vec<&Test> = results.tests.iter().filter(|test| test.is_prompt == is_prompt).collect();
        let longest = tests.iter().flat_map(|test| &test.rates).map(|rates| median(rates)).fold(0.0, f64::max);
        let (x, mut y) = (16 + panel * PANEL_WIDTH, 56);
        shapes += &text(
            x,
            y,
            r#" font-weight="bold""#,
            if is_prompt { "Prompt, tokens a second" } else { "Generation, tokens a second" },
        );
        for test in tests {
            y += 24;
            shapes += &text(x, y, "", &format!("{}, {}", test.model, test.name));
            y += 6;
            for (index, rate) in test.rates.iter().map(|rates| median(rates)).enumerate() {
                let width = rate / longest * (PANEL_WIDTH - 70) as f64;
                shapes += &(bar(x, y, width, index) + &text(x + width as usize + 6, y + 11, "", &format!("{rate:.1}")));
                y += BAR_HEIGHT;
            }
        }
        height = height.max(y + 14);
    }
    let size = format!(r#"width="{}" height="{height}""#, 2 * PANEL_WIDTH + 16);
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" {size} font-family=\"sans-serif\" font-size=\"12\">\n\
         <rect {size} fill=\"white\"/>\n{shapes}</svg>\n"
    )
}

fn bar(x: usize, y: usize, width: f64, contestant: usize) -> String {
    let colour = COLOURS[contestant % COLOURS.len()];
    format!("<rect x=\"{x}\" y=\"{y}\" width=\"{width:.0}\" height=\"{}\" fill=\"{colour}\"/>\n", BAR_HEIGHT - 2)
}

fn text(x: usize, y: usize, style: &str, words: &str) -> String {
    format!("<text x=\"{x}\" y=\"{y}\"{style}>{}</text>\n", words.replace('&', "&amp;").replace('<', "&lt;"))
}
