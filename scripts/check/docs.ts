import { existsSync, mkdirSync, rmSync, writeFileSync } from "node:fs"
import { dirname, join } from "node:path"
import { failOn, filesIn, read, root, sh } from "./shell.js"

const otherLanguages = new Set(["sh", "sql", "text", "json", "http", "mermaid"])

/** Each TypeScript block compiles as a module of its own, and each link to a file leads somewhere. */
export const checkDocs = (): object => {
  const folder = join(root, ".scratch/doc-blocks")
  rmSync(folder, { recursive: true, force: true })
  mkdirSync(folder, { recursive: true })
  const problems: Array<string> = []
  let blocks = 0
  for (const page of ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", ...filesIn("docs", ".md")]) {
    const text = read(page)
    const prose = text.replace(/^ *```(\w*)\n([^]*?)^ *```$/gm, (_, language: string, code: string, offset: number) => {
      const line = text.slice(0, offset).split("\n").length
      if (language === "ts") {
        blocks++
        // Padded, so that an error's line is the page's line.
        writeFileSync(
          join(folder, `${page.replaceAll("/", "-")}-${line}.ts`),
          `${"\n".repeat(line)}${code}\nexport {}\n`
        )
      } else if (!otherLanguages.has(language)) problems.push(`${page}:${line} has a block in an unknown language`)
      return ""
    })
    for (const [, target] of prose.matchAll(/\]\((?!\w+:)([^)#]+)[^)]*\)/g)) {
      if (!existsSync(join(root, dirname(page), target!))) problems.push(`${page} links to ${target}, which is missing`)
    }
  }
  writeFileSync(join(folder, "tsconfig.json"), JSON.stringify({ extends: "../../tsconfig.json", include: ["*.ts"] }))
  try {
    sh(root, "npx", "tsc", "-p", folder)
  } catch (error) {
    problems.push((error as Error).message)
  }
  failOn(problems)
  return { blocks }
}
