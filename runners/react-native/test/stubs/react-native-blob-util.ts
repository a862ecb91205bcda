import { existsSync } from "node:fs";
import { readFile, rename, stat, writeFile } from "node:fs/promises";

const dirs = { CacheDir: process.env.APP_FOLDER, DocumentDir: process.env.APP_FOLDER };

const exists = async (path: string) => existsSync(path);

export default { fs: { dirs, readFile, writeFile, stat, mv: rename, exists } };
