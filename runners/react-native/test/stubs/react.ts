// The library's hooks import these. No test renders a component.
function noComponent(): never {
  throw new Error("There is no React under Node.");
}

export { noComponent as useEffect, noComponent as useMemo, noComponent as useRef, noComponent as useState };
